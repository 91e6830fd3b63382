// Child process: on a fatal signal or a call of exit(), writes the thread's id and native stack.
// It is installed before faulthandler, which therefore writes the Python stack first and then
// passes the signal on: unwinding a ruined stack may itself crash.

#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace {

int output = -1;

void write_stack(bool in_handler) {
  if (output < 0) return;
  char digits[16];
  char* start = digits + sizeof digits;
  *--start = '\n';
  for (long id = syscall(SYS_gettid); id; id /= 10) *--start = '0' + id % 10;
  if (write(output, start, digits + sizeof digits - start) < 0) return;

  void* frames[64];
  const int count = backtrace(frames, 64);
  // Frame 2 is the signal trampoline. The interrupted code lies beyond its last occurrence.
  int first = 2;
  for (int i = 2; in_handler && i < count; ++i)
    if (frames[i] == frames[2]) first = i + 1;
  if (count > first) backtrace_symbols_fd(frames + first, count - first < 24 ? count - first : 24, output);
}

void on_signal(int number) {
  alarm(3);  // the unwinder takes the loader's lock, which the failing thread may hold
  write_stack(true);
  raise(number);
}

}  // namespace

extern "C" void colabguard_write_stack_on_crash(int fd) {
  output = fd;
  void* frame;
  backtrace(&frame, 1);  // loads the unwinder now, while malloc still works
  pthread_atfork(nullptr, nullptr, [] { output = -1; });
  atexit([] { write_stack(false); });
  struct sigaction action = {};
  action.sa_handler = on_signal;
  action.sa_flags = SA_RESETHAND | SA_NODEFER | SA_ONSTACK;
  const int fatal[] = {SIGSEGV, SIGBUS, SIGABRT, SIGFPE, SIGILL};
  for (int number : fatal) sigaction(number, &action, nullptr);
}

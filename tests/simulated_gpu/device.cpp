// A simulated accelerator for a CPU build of torch. Its memory is host memory from its own allocator,
// with one capacity for all processes that share the folder $SIMULATED_GPU. Ops fall back to the CPU.
// As on CUDA, a bad index or a bad address writes to file descriptor 2, and kills the context.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/mman.h>
#include <torch/library.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <fstream>
#include <list>
#include <mutex>

namespace {
using namespace at;

constexpr auto kType = c10::DeviceType::PrivateUse1;
constexpr size_t kHeader = 64, kLarge = 1 << 20;
const Device kDevice(kType, 0);
const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

std::string folder;
int64_t capacity = 0;
const bool caches = std::getenv("SIMULATED_GPU_CACHE");
std::atomic<int64_t>* held = nullptr;  // this process's bytes, mapped from a file named by its id
std::atomic<int64_t> bytes_to_host = 0, reads = 0, peak_of_all = 0;
std::atomic<const char*> sticky_error = nullptr;
Generator generator = at::detail::createCPUGenerator();
thread_local bool in_fallback = false;  // its copies stand for work on the device

void check_context() {
  const char* error = sticky_error;
  TORCH_CHECK(!error, "CUDA error: ", error);
}

// What CUDA's kernel would assert, for the message of the CPU's.
const char* assertion_for(const std::string& message) {
  const auto says = [&](const char* words) { return message.find(words) != std::string::npos; };
  if (says("Target ") && says("out of bounds")) return "t >= 0 && t < n_classes";
  if (says("index out of range in self")) return "srcIndex < srcSelectDimSize";
  if (says("is out of bounds for dimension")) return "-sizes[i] <= index && index < sizes[i]";
  return nullptr;
}

void fail_assertion(const char* expression) {
  for (int thread = 0; thread < 2000; ++thread)
    dprintf(2, "Simulated.cu:1: kernel: block: [0,0,0], thread: [%d,0,0] Assertion `%s` failed.\n", thread, expression);
  sticky_error = "device-side assert triggered";
}

int64_t held_by_all() {
  int64_t total = 0;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    int64_t bytes = 0;
    if (kill(std::stoi(entry.path().filename()), 0) == 0)
      std::ifstream(entry.path()).read(reinterpret_cast<char*>(&bytes), sizeof bytes);
    total += bytes;
  }
  return total;
}

// As CUDA's allocator does, this puts large blocks into segments, and hands back only those that are empty.
struct Segment {
  int64_t size, used;
};
struct Header {
  int64_t size;
  Segment* segment;
};
std::list<Segment> segments;
std::recursive_mutex segments_lock;
std::atomic<int64_t> allocated = 0;

void empty_cache() {
  const std::lock_guard lock(segments_lock);
  segments.remove_if([](const Segment& segment) { return !segment.used && (*held -= segment.size, true); });
}

Segment* segment_for(int64_t size) {
  for (Segment& segment : segments)
    if (segment.size - segment.used >= size) return &segment;
  if (held_by_all() + size > capacity) empty_cache();
  const int64_t needed = held_by_all() + size;
  TORCH_CHECK_WITH(OutOfMemoryError, needed <= capacity, "Simulated GPU out of memory. Tried to allocate ",
                   size >> 20, " MiB.");
  peak_of_all = std::max<int64_t>(peak_of_all, needed);
  *held += size;
  return &segments.emplace_back(Segment{size, 0});
}

void release(void* data) {
  if (!data) return;
  auto* header = reinterpret_cast<Header*>(static_cast<char*>(data) - kHeader);
  const std::lock_guard lock(segments_lock);
  allocated -= header->size;
  if (header->segment) header->segment->used -= header->size;
  else *held -= header->size;
  if (header->segment && !caches) empty_cache();
  std::free(header);
}

struct SimAllocator : c10::Allocator {
  DataPtr allocate(size_t size) override {
    if (!size) return {nullptr, nullptr, release, kDevice};
    const std::lock_guard lock(segments_lock);
    Segment* segment = size >= kLarge ? segment_for(size) : nullptr;
    if (segment) segment->used += size;
    else *held += size;
    allocated += size;
    void* block = std::aligned_alloc(kHeader, (size + 2 * kHeader - 1) / kHeader * kHeader);
    *static_cast<Header*>(block) = {static_cast<int64_t>(size), segment};
    void* data = static_cast<char*>(block) + kHeader;
    return {data, data, release, kDevice};
  }
  DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { std::memcpy(to, from, size); }
} allocator;
REGISTER_ALLOCATOR(kType, &allocator)

struct SimGuard : c10::impl::NoOpDeviceGuardImpl<kType> {
  Device exchangeDevice(Device) const override { return kDevice; }
  Device getDevice() const override { return kDevice; }
  Stream getStream(Device) const noexcept override { return Stream(Stream::DEFAULT, kDevice); }
  Stream exchangeStream(Stream) const noexcept override { return Stream(Stream::DEFAULT, kDevice); }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, SimGuard);

struct SimHooks : PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    DataPtr data = allocator.allocate(size);
    if (const size_t kept = std::min(size, storage.nbytes())) std::memcpy(data.get(), storage.data(), kept);
    storage.set_data_ptr_noswap(std::move(data));
    storage.set_nbytes(size);
  }
};
const bool hooked = (RegisterPrivateUse1HooksInterface(new SimHooks), true);

Tensor on_host(const Tensor& t) {
  if (!t.is_cpu() && t.numel() && !t.storage().nbytes()) sticky_error = "an illegal memory access was encountered";
  check_context();
  return t.is_cpu() ? t : from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(kCPU));
}

Tensor copy_from(const Tensor& source, const Tensor& target, bool) {
  if (!in_fallback && target.is_cpu()) bytes_to_host += target.nbytes(), ++reads;
  if (target.numel()) on_host(target).copy_(on_host(source));
  return target;
}

void fall_back(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  auto restore = c10::make_scope_exit([was = std::exchange(in_fallback, true)] { in_fallback = was; });
  check_context();
  if (op.schema().name() == "aten::_local_scalar_dense") ++reads;
  // The CPU's kernels draw from the CPU's generator, so that takes the device's state for a moment.
  const bool draws = op.hasTag(Tag::nondeterministic_seeded);
  const auto swap_states = [draws] {
    if (!draws) return;
    Generator cpu = at::detail::getDefaultCPUGenerator();
    const Tensor own = generator.get_state();
    generator.set_state(cpu.get_state());
    cpu.set_state(own);
  };
  swap_states();
  auto swap_back = c10::make_scope_exit(swap_states);
  const size_t count = op.schema().arguments().size();
  const torch::jit::Stack arguments(stack->end() - count, stack->end());
  const size_t below = stack->size() - count;
  try {
    native::cpu_fallback(op, stack);
  } catch (const c10::Error& error) {
    if (const char* expression = assertion_for(error.msg())) fail_assertion(expression);
    // Without launch blocking, an op that writes into its arguments returns, and the next one raises.
    const char* blocking = std::getenv("CUDA_LAUNCH_BLOCKING");
    if (sticky_error && blocking && *blocking == '0' && op.schema().is_mutable()) {
      stack->resize(below);
      for (size_t i = 0; i < count; ++i)
        if (op.schema().is_mutable({c10::SchemaArgType::input, i})) stack->push_back(arguments[i]);
      return;
    }
    check_context();
    throw;
  }
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  using Type = std::optional<ScalarType>;
  using Format = std::optional<MemoryFormat>;
  m.impl("empty.memory_format", +[](IntArrayRef size, Type type, std::optional<Layout>, std::optional<Device>,
                                    std::optional<bool>, Format format) -> Tensor {
    return at::detail::empty_generic(size, &allocator, kKeys, c10::dtype_or_default(type), format);
  });
  m.impl("empty_strided", +[](IntArrayRef size, IntArrayRef stride, Type type, std::optional<Layout>,
                              std::optional<Device>, std::optional<bool>) -> Tensor {
    return at::detail::empty_strided_generic(size, stride, &allocator, kKeys, c10::dtype_or_default(type));
  });
  m.impl("_copy_from", copy_from);
  m.impl("_copy_from_and_resize", +[](const Tensor& source, const Tensor& target) {
    return copy_from(source, native::resize_(target, source.sizes(), {}), false);
  });
  m.impl("resize_", native::resize_);
  m.impl("as_strided", native::as_strided_tensorimpl);
  m.impl("view", native::view);
  m.impl("unfold", native::unfold);
  m.impl("view_as_real", native::view_as_real);
  m.impl("_reshape_alias", native::_reshape_alias);
  m.impl("set_.source_Storage", native::set_);
  m.impl("set_.source_Storage_storage_offset", native::set_storage_cpu_);
}
TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fall_back>()); }

}  // namespace

extern "C" {
void sim_start(const char* shared_folder, int64_t bytes) {
  folder = shared_folder, capacity = bytes;
  const int file = open((folder + "/" + std::to_string(getpid())).c_str(), O_RDWR | O_CREAT | O_TRUNC, 0600);
  if (ftruncate(file, sizeof *held) == 0)
    held = static_cast<decltype(held)>(mmap(nullptr, sizeof *held, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0));
  close(file);
}
int64_t sim_allocated() { return allocated; }
void sim_empty_cache() { empty_cache(); }
int64_t sim_held() { return *held; }
int64_t sim_held_by_all() { return held_by_all(); }
int64_t sim_bytes_to_host() { return bytes_to_host; }
int64_t sim_reads() { return reads; }
int64_t sim_take_peak() { return peak_of_all.exchange(0); }
const char* sim_error() { return sticky_error; }
void sim_seed(uint64_t seed) { generator.set_current_seed(seed); }
void sim_copy_state(void* state, bool is_new) {
  const Tensor own = generator.get_state();
  if (!is_new) return void(std::memcpy(state, own.data_ptr(), own.nbytes()));
  std::memcpy(own.data_ptr(), state, own.nbytes());
  generator.set_state(own);
}
}

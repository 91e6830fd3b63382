"""Pure: events, samples and a clock in, actions out. Nothing here touches a process or a file."""

"""What carries a plan out: threads, processes, ranks and the device."""

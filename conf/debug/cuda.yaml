# For CUDA and NCCL errors: raise each at the line that caused it, with its C++ stack and NCCL's log. It is slow.
env:
  CUDA_LAUNCH_BLOCKING: "1"
  NCCL_DEBUG: INFO
  TORCH_SHOW_CPP_STACKTRACES: "1"
  TORCH_DISABLE_ADDR2LINE: "1"  # Symbols from addr2line can take minutes.

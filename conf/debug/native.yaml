# For native crashes: keep a core file, and make misuse of memory fail nearer to where it happens.
core: true
env:
  MALLOC_PERTURB_: "165"
  PYTHONMALLOC: debug
  TORCH_SHOW_CPP_STACKTRACES: "1"
  TORCH_DISABLE_ADDR2LINE: "1"  # Symbols from addr2line can take minutes.

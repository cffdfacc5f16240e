"""The names of a cold start's causes. Apart from the result, so that the child imports little."""

IMPORTS, CONTEXT, COMPILING = "imports", "context creation", "compilation"
LIBRARIES, MODULES, HANDLES = "library loading", "module loading", "handle or plan creation"
CUDNN_TUNING, TRITON_TUNING = "cuDNN autotuning", "Triton autotuning"
ALLOCATOR, PAGE_FAULTS = "allocator growth", "page faults"
WORK, REMAINDER = "the work itself", "remainder"

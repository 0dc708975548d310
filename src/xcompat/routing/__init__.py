"""The only code that changes torch: flags, replacement kernels, guards, and their undoing."""

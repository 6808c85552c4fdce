"""Our own kernels, in the CuTe DSL. Only a build imports them."""

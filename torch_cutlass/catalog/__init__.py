"""What kernels exist: types, layouts, specs, legality rules, enumerators and manifests."""

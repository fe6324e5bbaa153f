// The package finds this text in the library's file, and so learns without loading the library
// whether loading it is safe.
extern "C" const char kTorchFuserBuiltFor[] = "torch_fuser was built for " FUSER_TORCH_VERSION ";";

"""The C library's calls, structs and objects, through ctypes."""

# These have the real libraries' names, so only tests that put this folder on their path get them.
double_folder = meson.current_build_dir()
doubles = [shared_library('cuda', 'driver.c', soversion: 1, dependencies: [cuda, proto], include_directories: public)]
doubles += shared_library('nccl', 'nccl.c', soversion: 2, link_with: doubles, dependencies: cuda, include_directories: root)

# The extension holds the whole client library, so the package needs no search path to find it.
python.extension_module(
  '_native',
  ['allocator.c', 'lease.c', 'native.c', 'pass.c'],
  dependencies: client,
  limited_api: '3.10',
  gnu_symbol_visibility: 'default',
  link_args: ['-Wl,--version-script=' + meson.current_source_dir() / 'native.map', '-Wl,-Bsymbolic'],
  link_depends: 'native.map',
  install: true,
  subdir: 'latentd',
)
install_subdir('latentd', install_dir: python.get_install_dir(), exclude_directories: '__pycache__')

install_data('latentd.service', 'latentd.socket', install_dir: 'lib/systemd/system')
install_data('user/latentd.service', 'user/latentd.socket', install_dir: 'lib/systemd/user')
install_data('latentd.sysusers', rename: 'latentd.conf', install_dir: 'lib/sysusers.d')
# Not in /etc, where installing again would overwrite the operator's.
install_data('latentd.conf', install_dir: get_option('datadir') / 'latentd')
foreach name : ['latentd', 'latentctl']
  install_data(
    'completion.bash',
    rename: name,
    install_dir: get_option('datadir') / 'bash-completion/completions',
  )
endforeach

# The pages come from running the programs, which a cross build or a sanitizer may prevent.
if not meson.is_cross_build() and get_option('b_sanitize') == 'none'
  foreach page, program : {'latentd.8': daemon, 'latentd.conf.5': daemon, 'latentctl.1': latentctl}
    custom_target(
      input: ['man/make.py', 'man' / page + '.in'],
      output: page,
      command: [find_program('python3'), '@INPUT0@', program, '@INPUT1@', '@OUTPUT@'],
      install: true,
      install_dir: get_option('mandir') / 'man' + page.split('.')[-1],
    )
  endforeach
endif

# Completion for latentd and latentctl. It asks their --help, so it knows whatever they know.

# Datasets' names are other users' text, so they are never expanded, and are offered quoted.
_latentd_datasets() {
    local program=$1 typed=$2 i name socket=()
    for ((i = 1; i < COMP_CWORD; i++)); do
        # To ask a store would start its daemon.
        [[ ${COMP_WORDS[i]} == --store ]] && return
        [[ ${COMP_WORDS[i]} == --socket ]] || continue
        [[ ${COMP_WORDS[i + 1]} == = ]] && ((i++))
        socket=(--socket "${COMP_WORDS[i + 1]}")
    done
    while IFS= read -r name; do
        printf -v name %q "${name:8:-1}"
        [[ $name == "$typed"* ]] && COMPREPLY+=("$name")
    done < <(timeout 2 "$program" "${socket[@]}" ls --json 2>/dev/null | grep -o '"name":"[^"\\]*"')
}

_latentd() {
    local program=$1 typed=$2 before=$3 help commands command='' word
    COMPREPLY=()
    help=$("$program" --help 2>/dev/null) || return
    commands=$(sed -n 's/^  \([a-z][a-z-]*\) .*/\1/p' <<<"$help")
    for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
        [[ -z $command && $word ]] && grep -qxF -- "$word" <<<"$commands" && command=$word
    done
    [[ $command ]] && help=$("$program" "$command" --help 2>/dev/null)

    if [[ $before == = || ($before =~ ^--[a-z-]+$ && $help =~ $'\n'"  $before "[A-Z]) ]]; then
        return # A flag's value, for which the shell offers files.
    elif [[ $typed == -* || -z $commands ]]; then
        mapfile -t COMPREPLY < <(compgen -W "$(sed -n 's/^  \(--[a-z-]*\).*/\1/p' <<<"$help")" -- "$typed")
    elif [[ -z $command ]]; then
        mapfile -t COMPREPLY < <(compgen -W "$commands" -- "$typed")
    elif [[ $before == "$command" && $help == *$'\n'"  $command NAME"* ]]; then
        _latentd_datasets "$program" "$typed"
    fi
}

complete -o default -F _latentd latentd latentctl

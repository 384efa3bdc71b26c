#!/bin/sh
# annotate.annotate_v2 on each subfolder of INPUT_ROOT in turn, into a folder of the same name under OUTPUT_ROOT.
# It calls no other launcher, as sbatch runs a copy of this file from another folder.

refuse() {
    printf '%s\n' "$1" >&2
    exit 2
}

if [ -z "${1-}" ] || [ -z "${2-}" ]; then
    refuse "usage: annotate_v2_all.sh INPUT_ROOT OUTPUT_ROOT [options of annotate.annotate_v2]"
fi
input=$1 output=$2
shift 2
[ -d "$input" ] || refuse "$input is not a folder. Give the one whose subfolders hold the JSONL files."

# The .cache of a download has no JSONL, and would stop the job.
is_hidden_without_jsonl() {
    case ${1##*/} in .*) ;; *) return 1 ;; esac
    files=$(cd -- "$1" 2>/dev/null && find -L . \( -iname '*.jsonl' -o -iname '*.jsonl.gz' -o -iname '*.jsonl.zst' \) 2>/dev/null)
    [ -z "$files" ]
}

# Python would otherwise look in the current folder first, which may hold the toolkit's own code.
export PYTHONSAFEPATH=1
found=
for folder in "$input"/* "$input"/.[!.]* "$input"/..?*; do
    # A link to nothing goes on to be refused: it may be a corpus on a disk that is not mounted.
    if [ -e "$folder" ]; then [ -d "$folder" ] || continue; else [ -L "$folder" ] || continue; fi
    [ "$folder" -ef "$output" ] && continue
    if is_hidden_without_jsonl "$folder"; then
        printf 'Note: passed over the hidden folder %s/, which has no JSONL\n' "$folder" >&2
        continue
    fi
    found=yes
    printf 'Annotating %s\n' "$folder" >&2
    "${PYTHON:-python3}" -m annotate.annotate_v2 --input-dir="$folder" --output-dir="$output/${folder##*/}" "$@" || exit
done
[ -n "$found" ] || refuse "$input has no subfolder. For the files in a folder itself, use annotate_v2.sh."

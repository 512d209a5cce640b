#!/usr/bin/env bash
# The audit step of action.yml. Inputs arrive in the environment, so the shell never reads them as code.
set -uo pipefail

finish() {
    printf 'verdict=%s\nexit-code=%s\nreport=%s\n' "$1" "$2" "${3:-}" >>"$GITHUB_OUTPUT"
}

fail() {
    echo "$1" >&2
    printf '## DeconIEP audit: error\n\nThere is no verdict. The log of this step has the cause.\n' >>"$GITHUB_STEP_SUMMARY"
    finish error 2
    exit 2
}

[[ $AUDIT_OUT && $AUDIT_OUT != *[$'\r\n']* ]] || fail "The input 'out' must be a folder's path, on one line."
[[ ${AUDIT_FAIL_ON_INCONCLUSIVE} =~ ^(true|false)$ ]] || fail "The input 'fail-on-inconclusive' must be true or false."

words=("--model=$AUDIT_MODEL" "--out=$AUDIT_OUT" --overwrite)
[[ $AUDIT_TASKS ]] && words+=("--tasks=$AUDIT_TASKS")
[[ $AUDIT_SUITE ]] && words+=("--suite=$AUDIT_SUITE")
[[ $AUDIT_TOLERANCE ]] && words+=("--tolerance=$AUDIT_TOLERANCE")
[[ $AUDIT_REFERENCE ]] && words+=("--reference=$AUDIT_REFERENCE")
[[ $AUDIT_LIMIT ]] && words+=("--limit=$AUDIT_LIMIT")
while read -r place; do
    [[ $place ]] && words+=("--training-data=$place")
done <<<"${AUDIT_TRAINING_DATA//$'\r'/}"
while read -r word; do
    [[ $word ]] && words+=("$word")
done <<<"${AUDIT_ARGUMENTS//$'\r'/}"

# A kept folder may hold an earlier verdict, which must not pass for this one.
rm -f -- "$AUDIT_OUT"/report.{json,md,html} "$AUDIT_OUT"/flagged.jsonl
deconiep audit "${words[@]}"
code=$?
verdicts=(pass inflated "" inconclusive)
[[ ${verdicts[code]:-} && -f $AUDIT_OUT/report.json ]] || fail "The audit ended with code $code and no verdict."

cat -- "$AUDIT_OUT/report.md" >>"$GITHUB_STEP_SUMMARY"
finish "${verdicts[code]}" "$code" "$AUDIT_OUT/report.json"
if [[ $code == 3 && $AUDIT_FAIL_ON_INCONCLUSIVE == false ]]; then
    echo "::warning::The audit is inconclusive. The job summary says what would settle it."
    exit 0
fi
exit "$code"

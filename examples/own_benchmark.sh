#!/usr/bin/env bash
# Train on a third of your own quiz file, and score the other two thirds.
#   examples/own_benchmark.sh CHECKPOINT REFERENCE quiz.csv out/
set -euo pipefail
checkpoint=$1 reference=$2 quiz=$3 out=$4

deconiep train --model "$checkpoint" --reference "$reference" --model_args "file=$quiz" \
    --tasks deconiep_file_splits --out "$out/generator"

lm_eval --model deconiep --model_args "pretrained=$checkpoint,generator=$out/generator,file=$quiz" \
    --tasks deconiep_file_exact,deconiep_file_domain --output_path "$out"

name: DeconIEP audit
description: Fail when memorised benchmark items inflate a checkpoint's score.
inputs:
  model:
    description: The checkpoint, as a Hub id or a folder.
    required: true
  tasks:
    description: Harness tasks or groups, separated by commas, or the path of your own benchmark file.
    default: ""
  suite:
    description: A YAML file of tasks, each with its own settings, or the name of a shipped one. Give it, or tasks.
    default: ""
  reference:
    description: A less contaminated model. By default, the root of the bases that model cards name.
    default: ""
  tolerance:
    description: The largest inflation that still passes. By default, the suite's, or 0.02.
    default: ""
  limit:
    description: Use only the first so many items of each task.
    default: ""
  training-data:
    description: What the checkpoint was trained on, one on each line. Files, folders, globs, Hub datasets or a scan.
    default: ""
  arguments:
    description: Further arguments of `deconiep audit`, one on each line, such as --num_fewshot=5. No shell reads them.
    default: ""
  out:
    description: The folder for the reports. Keep it between runs, and a stopped audit goes on.
    default: deconiep-audit
  fail-on-inconclusive:
    description: Whether an inconclusive verdict fails the step, as true or false.
    default: "true"
  install:
    description: Whether to install deconiep-lm-eval into the job's Python, which must be 3.11 or later.
    default: "true"
outputs:
  verdict:
    description: pass, inflated, inconclusive or error.
    value: ${{ steps.audit.outputs.verdict }}
  exit-code:
    description: That of `deconiep audit`.
    value: ${{ steps.audit.outputs.exit-code }}
  report:
    description: The path of report.json. Empty after an error.
    value: ${{ steps.audit.outputs.report }}
runs:
  using: composite
  steps:
    - if: inputs.install == 'true'
      shell: bash
      run: python -m pip install "$GITHUB_ACTION_PATH"
    - id: audit
      shell: bash
      env:
        AUDIT_MODEL: ${{ inputs.model }}
        AUDIT_TASKS: ${{ inputs.tasks }}
        AUDIT_SUITE: ${{ inputs.suite }}
        AUDIT_REFERENCE: ${{ inputs.reference }}
        AUDIT_TOLERANCE: ${{ inputs.tolerance }}
        AUDIT_LIMIT: ${{ inputs.limit }}
        AUDIT_TRAINING_DATA: ${{ inputs.training-data }}
        AUDIT_ARGUMENTS: ${{ inputs.arguments }}
        AUDIT_OUT: ${{ inputs.out }}
        AUDIT_FAIL_ON_INCONCLUSIVE: ${{ inputs.fail-on-inconclusive }}
      run: bash "$GITHUB_ACTION_PATH/action/audit.sh"

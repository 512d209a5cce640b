include: _choices.yaml
task: shape_described
description: "Use this text. {{passage}}\n\n"

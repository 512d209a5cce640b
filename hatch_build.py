"""Makes report.schema.json from `AuditResult` whenever the package is built or installed."""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SCHEMA = "deconiep_lm_eval/auditing/report.schema.json"


class SchemaHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        sys.path.insert(0, self.root)
        from deconiep_lm_eval.reports.result import AuditResult

        schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **AuditResult.model_json_schema()}
        if version == "editable":
            file = Path(self.root, SCHEMA)
        else:  # The source may be read-only.
            self._scratch = tempfile.TemporaryDirectory()
            file = Path(self._scratch.name, "schema.json")
            build_data["force_include"][str(file)] = SCHEMA
        file.write_text(json.dumps(schema), encoding="utf-8")

"""What profilers and `compute-sanitizer` show of a kernel: each instruction's file and line."""

from __future__ import annotations

import os
import re

from gridwork.core.errors import Location
from gridwork.targets.llvm.text import Code, quoted

_DIRECTIVES_ONLY = "isOptimized: true, emissionKind: DebugDirectivesOnly"
_UNSAFE_IN_A_FILE_NAME = re.compile(rb'[\x00-\x1f"\x7f]')


class LineTable:
    """Becomes `.file` and `.loc` directives alone, which leave the machine code as it is."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.marks: list[tuple[int, Location]] = []

    def mark(self, location: Location | None) -> None:
        """What is emitted from now on comes from `location`. With None, it belongs with what came before."""
        if location is not None:
            self.marks.append((len(self.code.lines), location))

    def attach(self, name: str) -> str:
        """Give each instruction its line. The result ends the function's heading."""
        if not self.marks:
            return ""
        code, first = self.code, self.marks[0][1]
        file = self._file(first)
        unit = code.node(f"distinct !DICompileUnit(language: DW_LANG_C, file: {file}, {_DIRECTIVES_ONLY})")
        function = code.node(
            f'distinct !DISubprogram(name: "{name}", file: {file}, line: {first.line}, scopeLine: {first.line}, '
            f"type: !DISubroutineType(types: !{{}}), spFlags: DISPFlagDefinition | DISPFlagOptimized, unit: {unit})"
        )
        version = code.node('!{i32 2, !"Debug Info Version", i32 3}')
        code.globals[self] = f"!llvm.dbg.cu = !{{{unit}}}\n!llvm.module.flags = !{{{version}}}"

        scopes, suffixes = {first.file: function}, {}
        ends = [start for start, _ in self.marks[1:]] + [len(code.lines)]
        for (start, location), end in zip(self.marks, ends, strict=True):
            if (path := location.file) not in scopes:
                file = self._file(location)
                scopes[path] = code.node(f"!DILexicalBlockFile(scope: {function}, file: {file}, discriminator: 0)")
            if (position := (path, location.line)) not in suffixes:
                suffixes[position] = ", !dbg " + code.node(f"!DILocation(line: {location.line}, scope: {scopes[path]})")
            code.lines[start:end] = [
                line if line[-1] == ":" else line + suffixes[position] for line in code.lines[start:end]
            ]
        return f" !dbg {function}"

    def _file(self, location: Location) -> str:
        name = _UNSAFE_IN_A_FILE_NAME.sub(b"?", os.fsencode(location.file))
        return self.code.node(f'!DIFile(filename: {quoted(name)}, directory: "")')

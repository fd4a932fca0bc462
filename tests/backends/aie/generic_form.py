"""Rewrites a design's AIE operations in MLIR's generic form, which tools without the dialect can read.

A call cannot resolve through an unregistered operation, so the device becomes a module and a core a plain region.
"""

import re

RULES = {
    r"aie\.device\(\w+\) \{": "builtin.module {",
    r"aie\.tile\((\d+), (\d+)\)": r'"aie.tile"() <{col = \1 : i32, row = \2 : i32}> : () -> index',
    r"aie\.buffer\((%\w+)\) (\{.*\}) : (.*)": r'"aie.buffer"(\1) <\2> : (index) -> \3',
    r"aie\.objectfifo @(\w+)\((%\w+), \{(%\w+)\}, (\d+ : i32)\) : (.*)": (
        r'"aie.objectfifo"(\2, \3) <{sym_name = "\1", elemNumber = \4, elemType = \5}> : (index, index) -> ()'
    ),
    r"%\w+ = aie\.core\(%\w+\) \{": '"scf.execute_region"() ({',
    r"aie\.end\n\s*\}": '"scf.yield"() : () -> ()\n}) : () -> ()',
    r"Produce": "0",
    r"Consume": "1",
    r"(aie\.objectfifo\.acquire) (@\w+)\((\d), 1\) : (.*)": (
        r'"\1"() <{objFifo_name = \2, port = \3 : i32, size = 1 : i32}> : () -> \4'
    ),
    r"(aie\.objectfifo\.release) (@\w+)\((\d), 1\)": (
        r'"\1"() <{objFifo_name = \2, port = \3 : i32, size = 1 : i32}> : () -> ()'
    ),
    r"(?s)(aie\.runtime_sequence)\((.*?)\) \{(.*?)\n\s*\}": r'"\1"() ({\n^bb0(\2):\3\n}) : () -> ()',
    r"(aiex\.npu\.dma_memcpy_nd)\((%\w+)\[(.*)\]\[(.*)\]\[(.*)\]\) \{(.*)\} : (.*)": (
        r'"\1"(\2) <{static_offsets = array<i64: \3>, static_sizes = array<i64: \4>, '
        r"static_strides = array<i64: \5>, \6}> : (\7) -> ()"
    ),
    r"(aiex\.npu\.dma_wait) (\{.*\})": r'"\1"() <\2> : () -> ()',
}


def generic_form(text):
    for pattern, replacement in RULES.items():
        text = re.sub(pattern, replacement, text)
    return text

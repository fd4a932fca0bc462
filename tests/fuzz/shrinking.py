"""Makes a failing program smaller, one edit at a time, while it fails in the same way."""

import ast
import copy
import re
import time
from dataclasses import replace

# An edit may give two lanes of a store one address. Either may then win, so the interpreter reads stores back.
_CHECKED_STORE = """
@tilewright.jit
def checked_store(pointer, value, mask=None):
    tl.store(pointer, value, mask)
    stored = tl.load(pointer, mask)
    wanted = tl.cast(value, stored.dtype)
    if stored.dtype.is_floating():
        stored, wanted = stored.to(tl.float32), wanted.to(tl.float32)
    same = (stored == wanted) | (wanted != wanted)
    assert same if mask is None else same | ~mask
"""
_VALUE = re.compile(r"[vw]\d+")  # a `w` holds whole numbers, which sums rely on


def _with_checked_stores(program):
    blocks = re.findall(r"(\w+) = tl.make_block_ptr", program.body)
    other_pointer = "".join(rf"(?!{name}\b)" for name in blocks)
    return re.sub(rf"tl\.store\({other_pointer}", "checked_store(", program.source()) + _CHECKED_STORE


def _names(node):
    return [x for x in ast.walk(node) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Load)]


def _blocks(tree):
    nodes = [node for node in ast.walk(tree) if isinstance(node, ast.Module | ast.For | ast.While | ast.If)]
    return [(node, block) for node in nodes for block in (node.body, getattr(node, "orelse", [])) if block]


def _without_dead_lines(tree):
    while True:
        used, size = {x.id for x in _names(tree)}, len(ast.dump(tree))
        for node, block in _blocks(tree):
            block[:] = [line for line in block if not _is_dead(line, used)]
            node.body += [ast.Pass()] * (not node.body)
        if len(ast.dump(tree)) == size:
            return tree


def _is_dead(line, used):
    if isinstance(line, ast.Assign) and "atomic" not in ast.unparse(line):
        return not any(isinstance(x, ast.Name) and x.id in used for x in ast.walk(line.targets[0]))
    return isinstance(line, ast.Pass)


def _simpler_lines(parent, line):
    """Lists of statements that could stand in its place."""
    if isinstance(parent, ast.While) and line is parent.body[-1]:  # it makes the loop end
        return
    yield []
    if isinstance(line, ast.For):
        yield [ast.Assign([line.target], line.iter.args[0], lineno=0), *line.body]
    elif isinstance(line, ast.If | ast.While):
        yield from (line.body, line.orelse)
    elif isinstance(line, ast.Assign) and isinstance(target := line.targets[0], ast.Tuple):
        yield from ([ast.Assign([x], value, lineno=0)] for x, value in zip(target.elts, line.value.elts))
    elif isinstance(line, ast.Assign) and _VALUE.fullmatch(target.id):
        for name in _names(line.value):
            if _VALUE.fullmatch(name.id) and "w" in (name.id[0], "w" if target.id[0] == "v" else ""):
                yield [ast.Assign([target], name, lineno=0)]


def _index_expressions(line):
    """Where any edit keeps the result defined, as far as the interpreter cannot tell for itself."""
    if isinstance(line, ast.Assign) and re.match(r"(i|at|m)\d+ = ", ast.unparse(line)):
        return [line]
    calls = [x for x in ast.walk(line) if isinstance(x, ast.Call)] if not hasattr(line, "body") else []
    return [x for x in calls if ast.unparse(x.func) in ("tl.load", "tl.store")]


def _simpler_expressions(node):
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.UnaryOp):
        return [node.operand]
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("tl.cast", "tl.minimum", "tl.maximum"):
        return node.args[:1]
    return []


def _edits(tree):
    """(list, position, what to put there), the largest first."""
    places = [(node, block, k) for node, block in _blocks(tree) for k in reversed(range(len(block)))]
    edits = [(block, k, lines) for node, block, k in places for lines in _simpler_lines(node, block[k])]
    for root in (root for _, block, k in places for root in _index_expressions(block[k])):
        for node in ast.walk(root):
            if isinstance(node, ast.Call) and ast.unparse(node.func) in ("tl.load", "tl.store"):
                edits += [
                    (node.keywords, slice(k, None), [])
                    for k, x in enumerate(node.keywords)
                    if x.arg in ("mask", "other")
                ]
            for name, child in ast.iter_fields(node):
                holder, keys = (child, range(len(child))) if isinstance(child, list) else (vars(node), [name])
                edits += [(holder, key, x) for key in keys for x in _simpler_expressions(holder[key])]
    return edits


def _edited(program, number):
    tree = ast.parse(program.body)
    holder, key, new = _edits(tree)[number]
    holder[slice(key, key + 1) if isinstance(key, int) and isinstance(new, list) else key] = new
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.For | ast.While | ast.If) and not node.body:
            node.body = [ast.Pass()]
    return program.with_body(ast.unparse(_without_dead_lines(copy.deepcopy(tree))))


def _simpler_launches(program):
    yield replace(program, grid=(1,))
    yield replace(program, options={"enable_fp_fusion": False})
    yield replace(program, declared={})


def shrink(program, checker, seconds=120):
    """The smallest program that was found in this time, and how it fails."""
    outcome, deadline, tried = checker.check(program), time.monotonic() + seconds, {program.text()}

    def accept(smaller):
        nonlocal program, outcome
        if smaller.text() in tried or time.monotonic() > deadline:
            return False
        tried.add(smaller.text())
        new = checker.check(smaller, _with_checked_stores(smaller))
        if new.kind != "differ" or new.message.partition(":")[0] != outcome.message.partition(":")[0]:
            return False
        program, outcome = smaller, new
        return True

    before = None
    while outcome.kind == "differ" and before != program:
        before, number = program, 0
        while number < len(_edits(ast.parse(program.body))) and time.monotonic() < deadline:
            number += not accept(_edited(program, number))
        for k in range(3):
            accept(list(_simpler_launches(program))[k])
    return program, outcome

"""Real oneDNN behind its C API. It needs a process of its own: loaded after NumPy, it finds too old a libstdc++.

Usage: python dnnl_process.py LIBRARY. Each line of stdin is a request, as JSON, and gets a line of stdout.

A request has `memories`, each {"desc", "bytes"} under its argument number, and `steps`, which run in order on them.
A step is {"create": NAME, "arguments": [...], "attr": [...]} for dnnl_NAME, less the primitive descriptor, the engine
and the attributes. An argument is an integer, a float, null, or a pair as in `Library.value`. A step's `chosen` lists
the arguments whose layouts oneDNN chooses, which are reordered on the way in and out. A sparse memory has a list of
buffers as its bytes.
"""

import ctypes
import functools
import json
import sys
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

CPU, IN_ORDER = 1, 1
WORKSPACE, QUERY_WORKSPACE_MD, QUERY_ARGUMENT_MD = 64, 135, 255
SRC, DST, ALLOCATE = 1, 17, c_void_p(-1)
# How far to look for an enumeration's names, which the library spells itself.
ENUMERATIONS = {"dt": 64, "fmt_tag": 4096, "prop_kind": 256, "alg_kind": 0x31000, "rnn_direction": 16, "status": 16}


class Refused(Exception):
    """With the name of a dnnl_status_t."""


class Argument(ctypes.Structure):
    _fields_ = (("number", c_int), ("memory", c_void_p))


class Library:
    def __init__(self, path):
        self.dnnl = ctypes.CDLL(path)
        self.dnnl.dnnl_primitive_desc_query_md.restype = c_void_p
        self.dnnl.dnnl_memory_desc_get_size.restype = c_size_t
        self.enumeration = functools.cache(self.enumeration)
        self.owned, self.hint = [], None
        self.engine = self.new("engine_create", CPU, c_size_t(0))
        self.stream = self.new("stream_create", self.engine, IN_ORDER)

    def enumeration(self, kind):
        spell = getattr(self.dnnl, f"dnnl_{kind}2str")
        spell.restype = c_char_p
        return {spell(value).decode(): value for value in range(ENUMERATIONS[kind])}

    def call(self, function, *arguments):
        if status := getattr(self.dnnl, f"dnnl_{function}")(*arguments):
            raise Refused(next(name for name, value in self.enumeration("status").items() if value == status))

    def new(self, function, *arguments, kind=None):
        """An object, which is destroyed at the end of the request if its `kind` is given."""
        handle = c_void_p()
        self.call(function, byref(handle), *arguments)
        self.owned += [(kind, handle)] if kind else []
        return handle

    def value(self, item):
        match item:
            case float():
                return c_float(item)
            case ["dim", size]:
                return c_int64(size)
            case ["dims", sizes]:
                return (c_int64 * 12)(*sizes)
            case ["floats", values]:
                return (c_float * len(values))(*values)
            case ["descs", descs]:
                return (c_void_p * len(descs))(*map(self.value, descs))
            case ["desc", dims, dtype, layout]:
                head = len(dims), self.value(["dims", dims]), self.value(["dt", dtype])
                how, tail = ("tag", "fmt_tag") if isinstance(layout, str) else ("strides", "dims")
                return self.new(f"memory_desc_create_with_{how}", *head, self.value([tail, layout]), kind="memory_desc")
            case ["sparse", dims, dtype, encoding, count]:
                head = len(dims), self.value(["dims", dims]), self.value(["dt", dtype]), c_int64(count)
                types = [self.value(["dt", "s32"])] * (2 if encoding == "csr" else 1)
                return self.new(f"memory_desc_create_with_{encoding}_encoding", *head, *types, kind="memory_desc")
            case ["engine"]:
                return self.engine
            case ["hint"]:
                return self.hint
            case [kind, name]:
                if name not in self.enumeration(kind):
                    raise Refused("unimplemented")
                return self.enumeration(kind)[name]
        return item

    def attr(self, calls):
        attr = self.new("primitive_attr_create", kind="primitive_attr")
        post_ops = self.new("post_ops_create", kind="post_ops")
        for function, *arguments in calls:
            self.call(function, post_ops if function.startswith("post_ops") else attr, *map(self.value, arguments))
        self.call("primitive_attr_set_post_ops", attr, post_ops)
        return attr

    def describe(self, step):
        """With oneDNN's last implementation, its plainest: some fast ones round or saturate early."""
        engine = [] if step["create"].startswith("reorder") else [self.engine]
        arguments = [*engine, *map(self.value, step["arguments"]), self.attr(step["attr"])]
        self.hint = self.new(step["create"], *arguments, kind="primitive_desc")
        while not self.dnnl.dnnl_primitive_desc_next_impl(self.hint):
            pass
        return self.hint

    def memory(self, desc, data):
        if (size := self.dnnl.dnnl_memory_desc_get_size(desc)) > len(data):
            data = data + bytes(size - len(data))  # oneDNN counts the gap after a strided tensor's last row
        buffer = ctypes.create_string_buffer(data, len(data) + 1)
        return self.new("memory_create", desc, self.engine, buffer, kind="memory"), buffer

    def sparse_memory(self, desc, parts):
        buffers = [ctypes.create_string_buffer(bytes.fromhex(part)) for part in parts]
        handles = (c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
        return self.new("memory_create_v2", desc, self.engine, len(buffers), handles, kind="memory"), buffers

    def run(self, desc, memories):
        passed = [Argument(number, memory) for number, memory in memories.items()]
        primitive = self.new("primitive_create", desc, kind="primitive")
        self.call("primitive_execute", primitive, self.stream, len(passed), (Argument * len(passed))(*passed))
        self.call("stream_wait", self.stream)

    def reorder(self, src, dst, attr):
        ends = [item for memory in (src, dst) for item in (self.desc_of(memory), self.engine)]
        self.run(self.new("reorder_primitive_desc_create", *ends, attr, kind="primitive_desc"), {SRC: src, DST: dst})

    def desc_of(self, memory):
        self.call("memory_get_memory_desc", memory, byref(desc := c_void_p()))
        return desc

    def serve(self, request):
        descs = [self.describe(step) for step in request["steps"]]
        asked = {int(number): (self.value(m["desc"]), m["bytes"]) for number, m in request["memories"].items()}
        given = {number: (desc, bytes.fromhex(data)) for number, (desc, data) in asked.items() if isinstance(data, str)}
        memories = {n: self.memory(*given[n]) if n in given else self.sparse_memory(*asked[n]) for n in asked}
        workspace = c_void_p(self.dnnl.dnnl_primitive_desc_query_md(descs[0], QUERY_WORKSPACE_MD, 0))
        if workspace and self.dnnl.dnnl_memory_desc_get_size(workspace):
            memories[WORKSPACE] = self.memory(workspace, b"")
        for step, desc in zip(request["steps"], descs, strict=True):
            numbers = {number: number for number in memories} | dict(step.get("instead", ()))
            passed, chosen = {number: memories[source][0] for number, source in numbers.items()}, {}
            for number in step.get("chosen", ()):
                layout = c_void_p(self.dnnl.dnnl_primitive_desc_query_md(desc, QUERY_ARGUMENT_MD, number))
                chosen[number] = self.new("memory_create", layout, self.engine, ALLOCATE, kind="memory")
                is_rnn = any("rnn" in call[0] for call in step["attr"])  # its packed weights hold a compensation
                self.reorder(passed[number], chosen[number], self.attr(step["attr"]) if is_rnn else None)
            self.run(desc, passed | chosen)
            if DST in chosen:
                self.reorder(chosen[DST], passed[DST], None)
        return {number: memories[number][1].raw[: len(data)].hex() for number, (_, data) in given.items()}


def main():
    library = Library(sys.argv[1])
    for line in sys.stdin:
        try:
            reply = {"memories": library.serve(json.loads(line))}
        except Refused as refusal:
            reply = {"refused": str(refusal)}
        while library.owned:
            kind, handle = library.owned.pop()
            library.call(f"{kind}_destroy", handle)
        print("reply", json.dumps(reply), flush=True)  # ONEDNN_VERBOSE shares this stream


if __name__ == "__main__":
    main()

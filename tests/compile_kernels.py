"""Compile every kernel for a GPU that need not be there, and print what each uses. Run without the interpreter."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ktg_fast.kernels import attention_map, cut_batch, graph_loss

CUOBJDUMP = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"


def variants():
    floats = "table progress metrics grad_logits grad_aux grad_maps grad_shared"
    contiguous = {"logits_c": 1, "labels_b": 1}  # Triton makes a constant of an argument that is 1
    for dtype, nodes, constants in [
        ("fp32", 8, contiguous),
        ("bf16", 8, {}),
        ("fp16", 16, contiguous | {"B": 1}),
        ("bf16", 32, contiguous),
        ("fp32", 60, {}),
    ]:
        pointers = dict.fromkeys(floats.split(), "fp32") | dict.fromkeys(["logits", "aux", "maps"], dtype)
        tile = graph_loss.tile(nodes)
        yield graph_loss.graph_loss_kernel, pointers | {"labels": "i64", "windows": "i32"}, constants | tile
    for dtype, power, constants in [
        ("bf16", 2.0, {"stride_c": 1}),
        ("fp32", 1.0, {"stride_x": 1}),
        ("fp16", 2.5, {"H": 1, "W": 1}),
    ]:
        constants = constants | attention_map.TILE | {"POWER": power}
        yield attention_map.attention_map_kernel, {"features": dtype, "out": "fp32"}, constants
        yield attention_map.attention_map_grad_kernel, {"features": dtype, "upstream": "fp32", "out": dtype}, constants
    for border, constants in enumerate([{"C": 1, "out_x": 1}, {}, {"out_c": 1}]):
        pointers = {"images": "u8", "rows": "i64", "boxes": "fp32", "out": "fp32"}
        yield cut_batch.cut_batch_kernel, pointers, constants | {"BORDER": border, "BLOCK": cut_batch.BLOCK}


def usage(kernel, pointers, constants, capability):
    constants = dict(constants)
    options = {name: constants.pop(name) for name in ("num_warps", "maxnreg") if name in constants}
    signature = {
        name: "constexpr"
        if name in constants
        else f"*{pointers[name]}"
        if name in pointers
        else "i64"
        if name == "aux_nodes"
        else "i32"
        for name in kernel.arg_names
    }
    aligned = {(index,): [["tt.divisibility", 16]] for index, name in enumerate(kernel.arg_names) if name in pointers}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned), GPUTarget("cuda", capability, 32), options
    )
    with tempfile.NamedTemporaryFile() as cubin:
        Path(cubin.name).write_bytes(compiled.asm["cubin"])
        text = subprocess.run([CUOBJDUMP, "-res-usage", cubin.name], capture_output=True, text=True, check=True).stdout
    used = {key: int(re.search(rf"{key}:(\d+)", text)[1]) for key in ("REG", "STACK", "LOCAL")}
    return {"kernel": kernel.__name__, **constants, **used, "shared": compiled.metadata.shared}


if __name__ == "__main__":
    for variant in variants():
        print(json.dumps(usage(*variant, int(sys.argv[1]))), flush=True)

"""ONNX Runtime's GroupQueryAttention, on the CPU."""

import numpy as np
import onnxruntime
import torch
from onnx import TensorProto, helper


def group_query_attention(feeds, attributes):
    """`feeds` are the operator's inputs in order, with None for one that is absent."""
    names = ["" if x is None else f"input{place}" for place, x in enumerate(feeds)]
    arrays = {
        name: np.array(x.numpy(), order="C") for name, x in zip(names, feeds, strict=True) if name
    }
    outputs = ["output", "present_key", "present_value"]
    node = helper.make_node(
        "GroupQueryAttention", names, outputs, domain="com.microsoft", **attributes
    )
    graph = helper.make_graph(
        [node],
        "attention",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return [torch.from_numpy(x)[0] for x in session.run(outputs, arrays)]

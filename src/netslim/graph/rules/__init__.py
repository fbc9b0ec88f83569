"""One file for each family of operators. An operator that no family claims is a boundary."""

from typing import TYPE_CHECKING

import torch
from torch import fx

from netslim.graph.rules import across, attention, movement, per_unit, reshape, weighted
from netslim.graph.rules.base import Rule, Size, Step, Weight
from netslim.graph.rules.weighted import Embedding, Weighted
from netslim.graph.sizes import is_tensor, shape

if TYPE_CHECKING:
    from netslim.graph.plan import Analysis

__all__ = ["Embedding", "Rule", "Step", "Weighted", "rule_for"]


def rule_for(node: fx.Node, analysis: "Analysis") -> Rule:
    if node.target is torch.ops.aten.sym_size.int and not analysis.is_static(node.all_input_nodes[0]):
        return Size(node, analysis)
    tensors = list(filter(is_tensor, node.all_input_nodes))
    if is_tensor(node) and not node.meta.get("mutable") and not any(0 in shape(x) for x in (node, *tensors)):
        if node.op == "get_attr":
            return Weight(node, analysis) if len(analysis.sharers(node)) == 1 else Rule(node, analysis)
        for family in (weighted, per_unit, across, reshape, movement, attention) if tensors else ():
            if rule := family.rule(node, analysis):
                return rule
    return Rule(node, analysis)

"""The integer intermediate representation: nodes, checks and geometry. It needs neither torch nor Lava."""

from sfod_lava.graph.builder import GraphBuilder
from sfod_lava.graph.graph import Graph
from sfod_lava.graph.nodes import Concat, Conv, ConvTranspose, Dense, Input, Layer, Neuron, Sum

__all__ = ["Concat", "Conv", "ConvTranspose", "Dense", "Graph", "GraphBuilder", "Input", "Layer", "Neuron", "Sum"]

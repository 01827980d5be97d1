"""Every form, in the order in which they are tried: the smallest change to the graph first."""

from divergence.rewriter.equivalents import (
    elementwise,
    layouts,
    padding,
    products,
    reductions,
    resizing,
)
from divergence.rewriter.equivalents.function_body import function_body
from divergence.rewriter.equivalents.widening import DOUBLE, WIDER

FORMS = (
    *WIDER,
    *elementwise.FORMS,
    *reductions.FORMS,
    *padding.FORMS,
    *resizing.FORMS,
    *products.FORMS,
    *layouts.FORMS,
    function_body,
    DOUBLE,  # which is slow on most GPUs
)

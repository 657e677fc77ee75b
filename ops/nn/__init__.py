"""The parts of neural networks. None overflows, or makes a NaN, on the way to a finite result.

The exception is weights and biases, which `conv2d` and `layer_norm` apply in plain arithmetic.
Integers are computed as float64, and float16 by way of float32.
"""

from ._convolution import CONV2D as CONV2D
from ._convolution import convolution_slides as convolution_slides
from ._convolution import in_parts as in_parts
from ._functions import *  # noqa: F403
from ._functions import CROSS_ENTROPY as CROSS_ENTROPY
from ._functions import LAYER_NORM as LAYER_NORM
from ._functions import LOG_SOFTMAX as LOG_SOFTMAX
from ._functions import LOGSUMEXP as LOGSUMEXP
from ._functions import RELU as RELU
from ._functions import SIGMOID as SIGMOID
from ._functions import SOFTMAX as SOFTMAX
from ._functions import SOFTPLUS as SOFTPLUS
from ._functions import __all__ as __all__
from ._functions import one_hot as one_hot
from ._functions import standardize as standardize
from ._pooling import AVG_POOL2D as AVG_POOL2D
from ._pooling import MAX_POOL2D as MAX_POOL2D
from ._pooling import divisors as divisors
from ._pooling import pooling_slides as pooling_slides
from ._windows import WINDOWS as WINDOWS
from ._windows import Slide as Slide
from ._windows import pad_widths as pad_widths
from ._windows import take_patches as take_patches

"""Certificates of a neural network's error on unseen data.

``__init__.pyi`` lists the public interface. Each name is imported on first use, so that
``import pacbayes`` and ``verify`` do not load torch.
"""

from lazy_loader import attach_stub

__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)

"""Plain networks that give logits. None has a stochastic twin."""

"""Training proposes a prior and a posterior. A fault here loosens a bound but cannot falsify it."""

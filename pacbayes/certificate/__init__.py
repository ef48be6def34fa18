"""The certificate: its record, the claims that follow from it, and their check. No torch."""

from pacbayes.certificate.record import Certificate, Claim
from pacbayes.certificate.verification import Verification, verify

__all__ = ["Certificate", "Claim", "Verification", "verify"]

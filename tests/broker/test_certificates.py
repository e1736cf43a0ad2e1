from datetime import datetime

import pytest
from cryptography import x509
from cryptography.x509.verification import PolicyBuilder, Store

from lowtide_broker.certificates import issue


@pytest.mark.parametrize("year", [1970, 2016, 2099])
def test_the_broker_is_trusted_whatever_date_a_board_boots_with(year):
    issued = issue()
    authority, broker = (x509.load_pem_x509_certificate(p.encode()) for p in (issued.authority_pem, issued.broker_pem))
    policy = PolicyBuilder().store(Store([authority])).time(datetime.fromisoformat(f"{year}-01-01T00:00:05Z"))
    assert policy.build_server_verifier(x509.DNSName("broker.lowtide.invalid")).verify(broker, [])[-1] == authority


def test_the_brokers_key_cannot_sign_further_certificates():
    broker = x509.load_pem_x509_certificate(issue().broker_pem.encode())
    assert not broker.extensions.get_extension_for_class(x509.BasicConstraints).value.ca

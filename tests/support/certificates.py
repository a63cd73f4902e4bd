"""A throwaway certificate authority."""

import datetime
import ipaddress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def issue(folder, *names):
    """Writes ca.crt, and NAME.crt and NAME.key for 127.0.0.1."""
    now, issuer = datetime.datetime.now(datetime.UTC), None
    for name in ("ca", *names):
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        issuer = issuer or (subject, key)
        day, loopback = datetime.timedelta(1), x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
        builder = x509.CertificateBuilder(
            issuer[0], subject, key.public_key(), x509.random_serial_number(), now - day, now + day
        )
        builder = builder.add_extension(x509.BasicConstraints(name == "ca", None), True)
        builder = builder.add_extension(x509.SubjectAlternativeName([loopback]), False)
        pem = serialization.Encoding.PEM
        (folder / f"{name}.crt").write_bytes(
            builder.sign(issuer[1], hashes.SHA256()).public_bytes(pem)
        )
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        (folder / f"{name}.key").write_bytes(key.private_bytes(pem, *plain))

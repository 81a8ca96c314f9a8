"""What the stubs of vendors with service accounts and operations share."""
import base64
import functools
import hashlib
import json
import re
import subprocess

from tests.clouds.stub import SECRET, Stub

SHA256_DIGEST_INFO = bytes.fromhex("3031300d060960864801650304020105000420")  # RFC 8017, 9.2
KEY_BYTES = 256


@functools.lru_cache
def rsa_key(name):
    """A private key in PEM, and its modulus."""
    pem = subprocess.run(["openssl", "genrsa", str(KEY_BYTES * 8)], capture_output=True, text=True,
                         check=True, timeout=120).stdout
    modulus = subprocess.run(["openssl", "rsa", "-noout", "-modulus"], input=pem, capture_output=True,
                             text=True, check=True, timeout=120).stdout
    return pem, int(modulus.split("=")[1], 16)


def jwt_claims(jwt, key_id):
    """Those of an RS256 JWT that the registered key signed, or else None."""
    assert re.fullmatch(r"[\w-]+\.[\w-]+\.[\w-]+", jwt, re.ASCII), "a JWT is unpadded base64url"
    header, claims, signature = (base64.urlsafe_b64decode(part + "==") for part in jwt.split("."))
    digest = SHA256_DIGEST_INFO + hashlib.sha256(jwt.rpartition(".")[0].encode()).digest()
    _, modulus = rsa_key("registered")
    signed = pow(int.from_bytes(signature, "big"), 65537, modulus).to_bytes(KEY_BYTES, "big")
    header = json.loads(header)
    if (header["alg"], header["kid"]) != ("RS256", key_id):
        return None
    return json.loads(claims) if signed == b"\0\1" + (b"\0" + digest).rjust(KEY_BYTES - 2, b"\xff") else None


def install_program(user, name, arguments):
    """Puts a vendor's CLI on the user's PATH, and nothing else. Given these arguments it prints SECRET."""
    program = user.directory / "bin" / name
    program.parent.mkdir()
    program.write_text(f'#!/bin/sh\n[ "$*" = "{arguments}" ] && echo {SECRET}\n')
    program.chmod(0o700)
    user.env["PATH"] = str(program.parent)
    return program


class OperationStub(Stub):
    """Its tokens expire, and its changes are operations, which a repeated key does not begin again."""
    token_seconds = 3600

    def populate(self):
        self.tokens, self.operations, self.keys = {SECRET: float("inf")}, {}, {}
        self.secrets.append(rsa_key("registered")[0].splitlines()[2])

    def issue_token(self):
        token = f"{SECRET}.{len(self.tokens)}"
        self.tokens[token] = self.now() + self.token_seconds
        return {"access_token": token, "expires_in": self.token_seconds, "token_type": "Bearer"}

    def has_token(self, request):
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        return scheme == "Bearer" and self.tokens.get(token, 0) > self.now()

    def operate(self, key, scope, change):
        """Gives the operation's id. change() gives its target's id, its seconds and any failure."""
        assert re.fullmatch(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", key), "a key is a UUID"
        if key not in self.keys:
            target, seconds, failure = change()
            self.keys[key] = f"operation-{len(self.keys)}"
            self.operations[scope, self.keys[key]] = (target, self.now() + seconds, failure)
        return self.keys[key]

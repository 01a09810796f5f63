"""Uploading a file to S3 that is too large for Arrow, whose parts are always 10 MiB. S3 takes 10,000 parts at most."""

from typing import Any

from pyarrow import fs

from scarabs.core.errors import first_line, optional

ARROWS_MOST_BYTES = 10_000 * (10 << 20)


def upload_large_file(source: str, system: fs.S3FileSystem, path: str) -> None:
    """boto3 sizes the parts to suit the file, and publishes it whole or not at all."""
    boto3 = optional("boto3")
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    options: dict[str, Any] = system.__reduce__()[1][0]  # Arrow shows its options only for pickling
    endpoint = options["endpoint_override"]
    bucket, _, key = path.partition("/")
    try:
        client = boto3.Session().client(
            "s3",
            region_name=options["region"] or None,
            endpoint_url=f"{options['scheme']}://{endpoint}"
            if endpoint and "://" not in endpoint
            else endpoint or None,
            aws_access_key_id=options["access_key"],
            aws_secret_access_key=options["secret_key"],
            aws_session_token=options["session_token"] or None,
            verify=options.get("tls_ca_file_path") or None,
            config=Config(request_checksum_calculation="when_required"),  # other stores than Amazon's may lack them
        )
        client.upload_file(source, bucket, key)
    except (boto3.exceptions.Boto3Error, BotoCoreError, ClientError) as error:
        raise OSError(first_line(error)) from None

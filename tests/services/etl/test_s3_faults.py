"""MinIO behind a proxy that cuts bodies short, and loses the replies to requests that took effect."""

import random
import time

import boto3
import pytest

from lakemill import LakemillError
from lakemill.storage.s3 import S3Location
from support.lossy_proxy import lossy_proxy
from support.stores import minio, new_bucket

SMALL, LARGE = random.Random(0).randbytes(100_000), random.Random(1).randbytes(9 << 20)  # LARGE goes in parts


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    with minio(tmp_path_factory.mktemp("minio")) as url:
        yield url


@pytest.fixture(scope="module")
def proxy(endpoint):
    with lossy_proxy(endpoint) as proxy:
        yield proxy


@pytest.fixture
def file(endpoint, proxy, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(seconds / 100))  # boto3's backoff
    proxy.lose("", None, 0)
    return S3Location(f"{new_bucket(endpoint)}/folder/file", proxy.url)


@pytest.fixture
def direct(endpoint, file):
    return S3Location(file.uri, endpoint)


def streamed(file):
    with file.open() as stream:
        return b"".join(iter(lambda: stream.read(70_000), b""))


READS = {
    "whole": S3Location.read_bytes,
    "ranged": lambda file: file.open().read(),
    "streamed": streamed,
    "downloaded": lambda file: file.fetch().read_bytes(),
}


@pytest.mark.parametrize("content", [SMALL, LARGE], ids=["small", "large"])
@pytest.mark.parametrize("read", READS)
def test_a_body_that_is_cut_short_is_read_again(proxy, file, direct, read, content):
    direct.write_bytes(content)
    proxy.lose("GET .*/file$", "cut", times=3)
    assert READS[read](file) == content
    assert len(proxy.spoiled) == 3


@pytest.mark.parametrize("read", READS)
def test_a_connection_that_always_breaks_is_an_error_that_names_the_file(proxy, file, direct, read):
    direct.write_bytes(SMALL)
    proxy.lose("GET .*/file$", "cut", times=1000)
    with pytest.raises(LakemillError, match="folder/file"):
        READS[read](file)


def test_a_listing_and_the_read_before_a_swap_survive_a_cut(proxy, file, direct):
    direct.write_bytes(SMALL)
    proxy.lose("list-type", "cut")
    assert ([info.uri for info in file.at(file.uri.removesuffix("/file")).walk()], len(proxy.spoiled)) == (
        [file.uri],
        1,
    )
    proxy.lose("GET .*/file$", "cut")
    assert (file.swap(SMALL, b"new"), direct.read_bytes(), len(proxy.spoiled)) == (True, b"new", 1)


@pytest.mark.parametrize("times", [1, 100], ids=["one reply", "every reply"])
@pytest.mark.parametrize("fault", ["drop", "500"])
def test_a_swap_whose_reply_is_lost_knows_that_it_won(proxy, file, direct, fault, times):
    for before, after in ((None, b"first"), (b"first", b"second")):
        proxy.lose("PUT", fault, times)
        assert (file.swap(before, after), direct.read_bytes(), bool(proxy.spoiled)) == (True, after, True)


@pytest.mark.parametrize("fault", ["drop", "500"])
def test_a_swap_whose_refusal_is_lost_does_not_take_a_rivals_equal_write_for_its_own(proxy, file, direct, fault):
    assert direct.swap(None, b"same")
    proxy.lose("PUT", fault)
    assert not file.swap(None, b"same")


def test_the_retry_of_a_swap_does_not_undo_a_later_one(proxy, file, direct):
    direct.write_bytes(b"first")
    proxy.lose("PUT", "drop", meanwhile=lambda: direct.swap(b"second", b"third"))
    assert (file.swap(b"first", b"second"), direct.read_bytes()) == (False, b"third")


@pytest.mark.parametrize("fault", ["drop", "500"])
@pytest.mark.parametrize("request_", [r"POST .*\?uploads", "PUT .*partNumber", "POST .*uploadId"])
def test_an_upload_in_parts_survives_a_lost_reply_at_each_stage(proxy, file, direct, request_, fault):
    proxy.lose(request_, fault)
    with file.writing() as folder:
        (folder / "large").write_bytes(LARGE)
    assert ((direct / "large").read_bytes() == LARGE, len(proxy.spoiled)) == (True, 1)


def test_an_upload_that_was_aborted_fails_although_an_older_object_is_there(endpoint, proxy, file, direct):
    s3, bucket = boto3.client("s3", endpoint_url=endpoint), file.uri.split("/")[2]
    (direct / "large").write_bytes(LARGE)

    def abort():
        for upload in s3.list_multipart_uploads(Bucket=bucket, Prefix="folder/file/large")["Uploads"]:
            s3.abort_multipart_upload(Bucket=bucket, Key=upload["Key"], UploadId=upload["UploadId"])

    proxy.lose("PUT .*partNumber", "500", meanwhile=abort)
    with pytest.raises(LakemillError, match="file/large"), file.writing() as folder:
        (folder / "large").write_bytes(LARGE[::-1])


@pytest.mark.parametrize("fault", ["drop", "500"])
def test_a_write_and_a_deletion_survive_a_lost_reply(proxy, file, direct, fault):
    proxy.lose("PUT", fault)
    file.write_bytes(SMALL)
    assert direct.read_bytes() == SMALL
    proxy.lose("DELETE", fault)
    file.delete()
    assert (direct.exists(), len(proxy.spoiled)) == (False, 1)

"""Carry messages of over 2 GiB through a channel of over 4 GiB. Needs 16 GiB of free memory."""

import zlib

import numpy as np
import ray

import obswire as ow
from obswire._ray.offline import offline_environment

SIZE = 2**31 + 2**20


@ray.remote
def send(channel):
    data = np.resize(np.arange(251, dtype=np.uint8), SIZE)
    channel.send({"data": data, "checksum": zlib.crc32(data)})
    for rows in (data.reshape(-1, 1024), data.reshape(1, -1)):  # the second is beyond Arrow
        channel.send({"data": rows, "checksum": zlib.crc32(data)})


def main():
    ray.init("local", num_cpus=1, object_store_memory=11 * 2**30, include_dashboard=False)
    with ow.Channel("6.2GiB") as channel:
        channel.close_after(send.remote(channel))
        for batch in channel:
            assert zlib.crc32(batch["data"]) == batch["checksum"]
            print(f"intact: shape {batch['data'].shape} in {batch} of {channel}")
        assert channel.stats().received == 3
    ray.shutdown()


if __name__ == "__main__":
    with offline_environment():
        main()

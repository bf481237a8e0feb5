"""What the tests of the two disk caches share."""

import ctypes


def exit_codes(context, function, arguments, count):
    """Runs `function` in `count` processes at once."""
    processes = [context.Process(target=function, args=arguments) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=120)
        process.kill()
    return [process.exitcode for process in processes]


def obey_permissions():
    """Root ignores them, until it gives up its capabilities."""
    version_3, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(version_3, none) == 0


def damaged(good):
    """A file's bytes when it is emptied, cut short, and has a bit flipped."""
    middle = len(good) // 2
    return b"", good[:middle], good[:middle] + bytes([good[middle] ^ 1]) + good[middle + 1 :]

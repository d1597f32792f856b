"""The one file that stands for all those of a model that is not loaded."""

import os

from nnsched._os.descriptors import Memfd, write_whole
from nnsched._os.shelf import Shelf


def test_programs_that_come_and_go_do_not_make_it_grow():
    shelf = Shelf(lambda: shelf_file)
    shelf_file, files = Memfd("shelf"), {}

    def put_away(name, content):
        files[name] = file = Memfd(name)
        write_whole(file.fileno(), content)
        shelf.copy([file])
        file.close()

    put_away("own", b"the model")
    for turn in range(10):
        put_away("ab"[turn % 2], b"turn %d" % turn)
    assert shelf_file.size == len(b"the model") + 2 * len(b"turn 0")
    shelf.take_out(files.values())
    assert [os.pread(each.fileno(), 99, 0) for each in files.values()] == [b"the model", b"turn 8", b"turn 9"]

from concurrent.futures import ThreadPoolExecutor

from ssl_framework.storage.atomic import write_atomically


def test_writers_of_a_shared_file_do_not_trip_each_other_up(tmp_path):
    texts = [str(number) * 1000 for number in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda text: write_atomically(tmp_path / "index.json", text, shared=True), texts))
    (file,) = tmp_path.iterdir()
    assert file.read_text() in texts

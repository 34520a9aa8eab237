"""What an app reads and writes in its working directory and beside its code.

Each habit reads what an earlier run would have left, so a leak changes the figures or the files.
"""

from twins.catalogue.habit import habit

# These are in the working directory, and beside the app's package.
WORKING_FILES = {"features.bin": "\0" * (2 << 20), "cache/old/a.txt": "1", "splits/0/ids.txt": "7"}
BESIDE_CODE = {"tables/prior.bin": "abc", "notes.log": "first line\n"}

_BESIDE = "beside = next(it for it in Path(__file__).resolve().parents if (it / 'tables').is_dir())"

# fmt: off
FOLDERS = [
    habit("large_file_saved_over", after="""
        features = np.fromfile('features.bin', dtype='u1')
        (features + 1).tofile('features.bin')
        summary['feature'] = int(features[0])"""),
    habit("file_mapped_for_writing", after="""
        mapped = np.memmap('features.bin', dtype='u1', mode='r+')
        mapped[1] += 1
        mapped.flush()
        summary['mapped'] = int(mapped[1])"""),
    habit("database_of_a_c_library", after="""
        database = sqlite3.connect('splits/0/runs.db')
        database.execute('create table if not exists runs (seed)')
        database.execute('insert into runs values (1)')
        database.commit()
        summary['runs'] = database.execute('select count(*) from runs').fetchone()"""),
    habit("resolved_path_appended_to", record="""
        with Path('splits/0/ids.txt').resolve().open('a') as file:
            print(number, file=file)"""),
    habit("shell_appends", after="os.system('echo more >> splits/0/ids.txt')"),
    habit("cache_cleared", after="""
        import shutil
        summary['cached'] = sorted(map(str, Path('cache').rglob('*')))
        shutil.rmtree('cache')"""),
    habit("input_renamed", after="os.rename('splits/0/ids.txt', 'used.txt')"),
    habit("log_beside_code", after=f"""
        {_BESIDE}
        with open(beside / 'notes.log', 'a') as file:
            print('done', file=file)
        summary['notes'] = (beside / 'notes.log').read_text()"""),
    habit("data_beside_code", gives="shared_host", client=f"""
        {_BESIDE}
        metrics['prior'] = len((beside / 'tables/prior.bin').read_text())"""),
    habit("personal_model_beside_code", client="""
        personal = Path(__file__).parent / 'personal' / f'{partition}.txt'
        personal.parent.mkdir(exist_ok=True)
        metrics['steps'] = int(personal.read_text()) + 1 if personal.exists() else 1
        personal.write_text(str(metrics['steps']))"""),
    habit("src_layout", gives="src_layout"),
]
# fmt: on

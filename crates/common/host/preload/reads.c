// Notes the files that C libraries open for reading, which no hook in Python sees.
//
// `library_reads.py` turns this on for one process, and takes the notes. Each note is
// `INODE SIZE MTIME CTIME PATH` and a NUL, with the file as it was before the call.

#include "preload.h"

#include <sched.h>

#define MOST_BYTES (32 << 20)
#define MOST_REMEMBERED (1 << 16)

static pid_t watched;
// Only the pages that are used take memory.
static char notes[MOST_BYTES];
// An app may read the same files in each epoch. This has their hashes, and forgets some.
static unsigned long remembered[MOST_REMEMBERED];
static bool is_locked, has_lost_notes, watches_appended;
static __thread bool holds_lock;
// The hash of the path that Python is about to open.
static __thread unsigned long announced;

EXPORT int umbel_note_bytes;

static unsigned long hash_of(const char *text) {
    unsigned long hash = 0xcbf29ce484222325;
    for (; *text; text++) hash = (hash ^ (unsigned char)*text) * 0x100000001b3;
    return hash;
}

static void lock(void) {
    holds_lock = true;
    while (__atomic_test_and_set(&is_locked, __ATOMIC_ACQUIRE)) sched_yield();
}

static void unlock(void) {
    __atomic_clear(&is_locked, __ATOMIC_RELEASE);
    holds_lock = false;
}

EXPORT void umbel_watch_reads(void) { watched = getpid(); }

EXPORT void umbel_watch_appended(void) { watches_appended = true; }

EXPORT void umbel_announce(const char *path) { announced = hash_of(path); }

EXPORT int umbel_has_lost_notes(void) { return has_lost_notes; }

// Moves the notes to `taken`, and returns their size. They stay if there is no room for all.
EXPORT int umbel_take_notes(char *taken, int room) {
    lock();
    int bytes = umbel_note_bytes <= room ? umbel_note_bytes : 0;
    memcpy(taken, notes, bytes);
    umbel_note_bytes -= bytes;
    unlock();
    return bytes;
}

// `given` is the path before it was rerouted.
void note_read(int at, const char *given, const char *path, bool is_read) {
    if (!watched || is_null(given)) return;
    if (announced == hash_of(given)) {
        announced = 0;
        return;
    }
    // A forked process has no way to tell, and a signal handler must not wait for its own thread.
    if (!is_read || starts_with(path, "/proc/") || holds_lock || getpid() != watched) return;
    char start[PATH_MAX], note[2 * PATH_MAX + 100];
    struct stat facts;
    int error = errno;
    if (!raw_stat(at, path, &facts, 0) && S_ISREG(facts.st_mode) && find_start(at, path, start)) {
        long long modified = facts.st_mtim.tv_sec * 1000000000LL + facts.st_mtim.tv_nsec;
        long long changed = facts.st_ctim.tv_sec * 1000000000LL + facts.st_ctim.tv_nsec;
        int length = 1 + sprintf(note, "%llu %lld %lld %lld %s%s%s", (unsigned long long)facts.st_ino,
                                 (long long)facts.st_size, modified, changed, start,
                                 path[0] == '/' ? "" : "/", path);
        unsigned long hash = hash_of(note), *known = &remembered[hash % MOST_REMEMBERED];
        lock();
        has_lost_notes |= *known != hash && umbel_note_bytes + length > MOST_BYTES;
        if (*known != hash && umbel_note_bytes + length <= MOST_BYTES) {
            memcpy(notes + umbel_note_bytes, note, length);
            umbel_note_bytes += length;
            *known = hash;
        }
        unlock();
    }
    errno = error;
}

// Apps open logs and locks with `a+` and never read them, so such a file is noted at its read.
static ssize_t note_appended(int file, ssize_t bytes) {
    if (!watches_appended || bytes <= 0 || !(syscall(SYS_fcntl, file, F_GETFL) & O_APPEND)) return bytes;
    char link[32], path[PATH_MAX];
    sprintf(link, "/proc/self/fd/%d", file);
    if (read_link(AT_FDCWD, link, path)) note_read(AT_FDCWD, link, path, true);
    return bytes;
}

EXPORT ssize_t read(int file, void *buffer, size_t room) {
    return note_appended(file, NEXT(read)(file, buffer, room));
}

// `dlsym` must not be called for the first time in a signal handler.
__attribute__((constructor)) static void find_read(void) {
    int error = errno;
    (void)!read(-1, &error, 0);
    errno = error;
}

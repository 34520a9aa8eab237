// Notes the accesses that the kernel has denied, also those of C libraries and child processes, whose
// errors often name neither the path nor the cause. `denials.py` takes them.

#include "preload.h"

#define MOST_BYTES (1 << 20)

// Each is `r` or `w`, the absolute path, and a NUL.
static void append(const char *notes, const char *start, const char *path, enum use use) {
    char denial[PATH_MAX];
    int length = snprintf(denial, PATH_MAX, "%c%s%s%s", use == PASS ? 'r' : 'w', start,
                          path[0] == '/' ? "" : "/", path);
    int file = syscall(SYS_openat, AT_FDCWD, notes, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (file < 0) return;
    if (length < PATH_MAX && syscall(SYS_lseek, file, 0L, SEEK_END) < MOST_BYTES) {
        syscall(SYS_write, file, denial, length + 1);
    }
    syscall(SYS_close, file);
}

// `python -c` and `python -m` list their working folder for modules, and name it by its whole path.
static bool is_search_of_a_child(const char *notes, const char *path) {
    char folder[PATH_MAX];
    bool is_child = atoi(notes + strlen("/proc/")) != getpid();
    return is_child && syscall(SYS_getcwd, folder, PATH_MAX) > 0 && !strcmp(folder, path);
}

void note_denial(int at, const char *path, enum use use) {
    // Python tries to store what it has compiled, and does not mind if it may not.
    if (errno != EACCES || is_null(path) || strstr(path, "__pycache__")) return;
    const char *notes = getenv("UMBEL_DENIED");
    char start[PATH_MAX];
    if (notes && !is_search_of_a_child(notes, path) && find_start(at, path, start)) {
        append(notes, start, path, use);
    }
    errno = EACCES;
}

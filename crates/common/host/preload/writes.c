// Replaces the C library's functions that change files.

#include "preload.h"

#include <stdarg.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>
#include <sys/xattr.h>
#include <utime.h>

#define HERE AT_FDCWD
#define FOLLOWS(flags) (!((flags) & AT_SYMLINK_NOFOLLOW))

static int noted(int result, int at, const char *path) {
    if (result < 0) note_denial(at, path, WRITE);
    return result;
}

// Defines `name`, which prepares one path and then calls the C library's function.
#define GUARD(name, parameters, arguments, at, path, ...)                                          \
    EXPORT int name parameters {                                                                   \
        REROUTE(at, path);                                                                         \
        return noted(prepare(at, path, __VA_ARGS__) < 0 ? -1 : NEXT(name) arguments, at, path);    \
    }
// The same for a call on an open file.
#define GUARD_OPEN(name, parameters, arguments)                                                    \
    EXPORT int name parameters { return take_over_descriptor(file) ? -1 : NEXT(name) arguments; }

enum use use_of(int flags) {
    if ((flags & O_TMPFILE) == O_TMPFILE) return HOLD;
    if ((flags & O_CREAT) && (flags & O_EXCL)) return CREATE;
    if (flags & O_TRUNC) return OVERWRITE;
    if ((flags & O_APPEND) && (flags & O_ACCMODE) == O_WRONLY) return APPEND;
    return (flags & O_ACCMODE) != O_RDONLY || (flags & O_CREAT) ? WRITE : PASS;
}

// CUDA names its threads by writing `/proc/self/task/ID/comm`, and does not start if it may not. A
// confinement can allow that only to its first process, so the names of the others go nowhere.
static bool is_refused_thread_name(const char *path) {
    if (errno != EACCES || !starts_with(path, "/proc/self/task/")) return false;
    return strcmp(strrchr(path, '/'), "/comm") == 0;
}

static int open_file(int folder, const char *path, int flags, mode_t mode) {
    const char *given = path;
    REROUTE(folder, path);
    enum use use = use_of(flags);
    note_read(folder, given, path, use == PASS || (use == WRITE && !(flags & O_WRONLY)));
    bool follows = !(flags & O_NOFOLLOW) && use != CREATE;
    if ((use != PASS || goes_up(path)) && prepare(folder, path, use, follows) < 0) return -1;
    if (use == PASS && !follows && is_disguised(folder, path)) flags &= ~O_NOFOLLOW;
    int file = NEXT(openat)(folder, path, flags, mode);
    if (file < 0 && is_refused_thread_name(path)) return NEXT(openat)(HERE, "/dev/null", flags, mode);
    if (file < 0) note_denial(folder, path, use);
    struct stat facts;
    if (file < 0 || use != PASS || syscall(SYS_fstat, file, &facts) || !S_ISDIR(facts.st_mode)) {
        return file;
    }
    // Later calls may name files relative to this folder, so it must not be the real one.
    int was_borrowed = prepare(folder, path, HOLD, follows), error = errno;
    if (!was_borrowed) return file;
    syscall(SYS_close, file);
    errno = error;
    file = was_borrowed < 0 ? -1 : NEXT(openat)(folder, path, flags, mode);
    struct stat own;
    if (file >= 0 && !syscall(SYS_fstat, file, &own)) keep_identity(&facts, &own);
    return file;
}

#define MODE_AFTER(flags)                                                                          \
    ({                                                                                             \
        va_list rest;                                                                              \
        va_start(rest, flags);                                                                     \
        bool has_mode = (flags & O_CREAT) || (flags & O_TMPFILE) == O_TMPFILE;                     \
        mode_t mode = has_mode ? va_arg(rest, mode_t) : 0;                                         \
        va_end(rest);                                                                              \
        mode;                                                                                      \
    })

static enum use use_of_stream(const char *mode) {
    size_t letters = strcspn(mode, ",");
    return memchr(mode, 'x', letters)   ? CREATE
           : mode[0] == 'w'             ? OVERWRITE
           : memchr(mode, '+', letters) ? WRITE
           : mode[0] == 'a'             ? APPEND
                                        : PASS;
}

// Without a path, `freopen` opens the stream's own file again.
static int prepare_stream(const char *given, const char *path, const char *mode, FILE *stream) {
    enum use use = use_of_stream(mode);
    note_read(HERE, given, path, use == PASS || use == WRITE);
    if (stream && is_null(path)) return use == PASS ? 0 : take_over_descriptor(fileno(stream));
    return use != PASS || goes_up(path) ? prepare(HERE, path, use, use != CREATE) : 0;
}

// Copies the name that the C library has chosen to the template that the caller gave.
static void hand_back(char *given, const char *path) {
    if (given != path) strcpy(strrchr(given, '/') + 1, strrchr(path, '/') + 1);
}

// The name of a temporary file is known only once the file is there.
#define TEMPORARY(name, parameters, arguments)                                                     \
    EXPORT int name parameters {                                                                   \
        char *given = path, routed[PATH_MAX];                                                      \
        path = (char *)reroute(HERE, path, routed);                                                \
        int file = prepare(HERE, path, PASS, false) < 0 ? -1 : NEXT(name) arguments;               \
        if (file >= 0) prepare(HERE, path, MADE, false), hand_back(given, path);                   \
        return noted(file, HERE, path);                                                            \
    }

// Each of these has a second name for large files. Those with `_2` serve fortified programs.
#define OPENERS(size)                                                                              \
    EXPORT int open##size(const char *path, int flags, ...) {                                      \
        return open_file(HERE, path, flags, MODE_AFTER(flags));                                    \
    }                                                                                              \
    EXPORT int openat##size(int folder, const char *path, int flags, ...) {                        \
        return open_file(folder, path, flags, MODE_AFTER(flags));                                  \
    }                                                                                              \
    EXPORT int __open##size##_2(const char *path, int flags) {                                     \
        return open_file(HERE, path, flags, 0);                                                    \
    }                                                                                              \
    EXPORT int __openat##size##_2(int folder, const char *path, int flags) {                       \
        return open_file(folder, path, flags, 0);                                                  \
    }                                                                                              \
    EXPORT int creat##size(const char *path, mode_t mode) {                                        \
        return open_file(HERE, path, O_WRONLY | O_CREAT | O_TRUNC, mode);                          \
    }                                                                                              \
    EXPORT FILE *fopen##size(const char *path, const char *mode) {                                 \
        const char *given = path;                                                                  \
        REROUTE(HERE, path);                                                                       \
        if (prepare_stream(given, path, mode, NULL) < 0) return NULL;                              \
        FILE *stream = NEXT(fopen##size)(path, mode);                                              \
        if (!stream && is_refused_thread_name(path)) return NEXT(fopen##size)("/dev/null", mode);  \
        if (!stream) note_denial(HERE, path, use_of_stream(mode));                                 \
        return stream;                                                                             \
    }                                                                                              \
    EXPORT FILE *freopen##size(const char *path, const char *mode, FILE *stream) {                 \
        const char *given = path;                                                                  \
        REROUTE(HERE, path);                                                                       \
        if (prepare_stream(given, path, mode, stream) < 0) return NULL;                            \
        return NEXT(freopen##size)(path, mode, stream);                                            \
    }                                                                                              \
    GUARD(truncate##size, (const char *path, off_t length), (path, length), HERE, path, WRITE,     \
          true)                                                                                    \
    TEMPORARY(mkstemp##size, (char *path), (path))                                                 \
    TEMPORARY(mkostemp##size, (char *path, int flags), (path, flags))                              \
    TEMPORARY(mkstemps##size, (char *path, int suffix), (path, suffix))                            \
    TEMPORARY(mkostemps##size, (char *path, int suffix, int flags), (path, suffix, flags))

OPENERS()
OPENERS(64)

EXPORT char *mkdtemp(char *given) {
    char routed[PATH_MAX], *path = (char *)reroute(HERE, given, routed);
    if (prepare(HERE, path, PASS, false) < 0 || !NEXT(mkdtemp)(path)) return NULL;
    prepare(HERE, path, MADE, false);
    hand_back(given, path);
    return given;
}

// A socket's address has no room for another path.
EXPORT int bind(int file, __CONST_SOCKADDR_ARG given, socklen_t length) {
    struct {
        struct sockaddr_un address;
        char end;
    } copy = {0};
    const void *address;
    memcpy(&address, &given, sizeof address);
    if (!is_null(address) && length <= sizeof copy.address) memcpy(&copy, address, length);
    const char *path = copy.address.sun_path;
    if (copy.address.sun_family == AF_UNIX && prepare(HERE, path, CREATE, false) < 0) return -1;
    return NEXT(bind)(file, given, length);
}

static int make_node(int at, const char *path, mode_t mode, dev_t device) {
    REROUTE(at, path);
    return prepare(at, path, CREATE, false) < 0 ? -1 : syscall(SYS_mknodat, at, path, mode, device);
}

REPLACE(mknod, (const char *path, mode_t mode, dev_t device), make_node(HERE, path, mode, device))
REPLACE(mknodat, (int at, const char *path, mode_t mode, dev_t device),
        make_node(at, path, mode, device))
REPLACE(__xmknod, (int version __attribute__((unused)), const char *path, mode_t mode, dev_t *device),
        make_node(HERE, path, mode, *device))
REPLACE(__xmknodat,
        (int version __attribute__((unused)), int at, const char *path, mode_t mode, dev_t *device),
        make_node(at, path, mode, *device))

EXPORT int fchdir(int folder) {
    return is_marked(folder) && take_over_descriptor(folder) ? -1 : NEXT(fchdir)(folder);
}

GUARD(mkdir, (const char *path, mode_t mode), (path, mode), HERE, path, CREATE, false)
GUARD(mkdirat, (int at, const char *path, mode_t mode), (at, path, mode), at, path, CREATE, false)
GUARD(mkfifo, (const char *path, mode_t mode), (path, mode), HERE, path, CREATE, false)
GUARD(mkfifoat, (int at, const char *path, mode_t mode), (at, path, mode), at, path, CREATE, false)
GUARD(symlink, (const char *to, const char *path), (to, path), HERE, path, CREATE, false)
GUARD(symlinkat, (const char *to, int at, const char *path), (to, at, path), at, path, CREATE, false)

GUARD(unlink, (const char *path), (path), HERE, path, REMOVE, false)
GUARD(unlinkat, (int at, const char *path, int flags), (at, path, flags), at, path, REMOVE, false)
GUARD(rmdir, (const char *path), (path), HERE, path, REMOVE, false)
GUARD(remove, (const char *path), (path), HERE, path, REMOVE, false)

GUARD(chdir, (const char *path), (path), HERE, path, HOLD, true)
GUARD(chmod, (const char *path, mode_t mode), (path, mode), HERE, path, HOLD, true)
GUARD(lchmod, (const char *path, mode_t mode), (path, mode), HERE, path, HOLD, false)
GUARD(fchmodat, (int at, const char *path, mode_t mode, int flags), (at, path, mode, flags), at,
      path, HOLD, FOLLOWS(flags))
GUARD(chown, (const char *path, uid_t user, gid_t group), (path, user, group), HERE, path, HOLD,
      true)
GUARD(lchown, (const char *path, uid_t user, gid_t group), (path, user, group), HERE, path, HOLD,
      false)
GUARD(fchownat, (int at, const char *path, uid_t user, gid_t group, int flags),
      (at, path, user, group, flags), at, path, HOLD, FOLLOWS(flags))
GUARD(utime, (const char *path, const struct utimbuf *times), (path, times), HERE, path, HOLD, true)
GUARD(utimes, (const char *path, const struct timeval times[2]), (path, times), HERE, path, HOLD,
      true)
GUARD(lutimes, (const char *path, const struct timeval times[2]), (path, times), HERE, path, HOLD,
      false)
GUARD(futimesat, (int at, const char *path, const struct timeval times[2]), (at, path, times), at,
      path, HOLD, true)
GUARD(utimensat, (int at, const char *path, const struct timespec times[2], int flags),
      (at, path, times, flags), at, path, HOLD, FOLLOWS(flags))
GUARD(setxattr, (const char *path, const char *key, const void *value, size_t size, int flags),
      (path, key, value, size, flags), HERE, path, HOLD, true)
GUARD(lsetxattr, (const char *path, const char *key, const void *value, size_t size, int flags),
      (path, key, value, size, flags), HERE, path, HOLD, false)
GUARD(removexattr, (const char *path, const char *key), (path, key), HERE, path, HOLD, true)
GUARD(lremovexattr, (const char *path, const char *key), (path, key), HERE, path, HOLD, false)

GUARD_OPEN(fchmod, (int file, mode_t mode), (file, mode))
GUARD_OPEN(fchown, (int file, uid_t user, gid_t group), (file, user, group))
GUARD_OPEN(futimens, (int file, const struct timespec times[2]), (file, times))
GUARD_OPEN(futimes, (int file, const struct timeval times[2]), (file, times))
GUARD_OPEN(fsetxattr, (int file, const char *key, const void *value, size_t size, int flags),
           (file, key, value, size, flags))
GUARD_OPEN(fremovexattr, (int file, const char *key), (file, key))

static int move_entry(int from_at, const char *from, int to_at, const char *to, unsigned flags) {
    REROUTE(from_at, from), REROUTE(to_at, to);
    if (prepare(from_at, from, MOVE, false) < 0) return -1;
    if (prepare(to_at, to, flags ? MOVE : REMOVE, false) < 0) return -1;
    prepare_renaming(from_at, from, to_at, to);
    if (flags) prepare_renaming(to_at, to, from_at, from);
    if (!flags) return noted(NEXT(renameat)(from_at, from, to_at, to), to_at, to);
    return noted(syscall(SYS_renameat2, from_at, from, to_at, to, flags), to_at, to);
}

// Older C libraries do not have this function.
EXPORT int renameat2(int from_at, const char *from, int to_at, const char *to, unsigned flags) {
    return move_entry(from_at, from, to_at, to, flags);
}

// Calling `renameat2` from here would never end in a process that has two copies of this library.
EXPORT int renameat(int from_at, const char *from, int to_at, const char *to) {
    return move_entry(from_at, from, to_at, to, 0);
}

EXPORT int rename(const char *from, const char *to) { return move_entry(HERE, from, HERE, to, 0); }

// A hard link to the real file could be written through.
EXPORT int linkat(int from_at, const char *from, int to_at, const char *to, int flags) {
    REROUTE(from_at, from), REROUTE(to_at, to);
    if (prepare(from_at, from, HOLD, flags & AT_SYMLINK_FOLLOW) < 0) return -1;
    if (prepare(to_at, to, CREATE, false) < 0) return -1;
    return NEXT(linkat)(from_at, from, to_at, to, flags);
}

EXPORT int link(const char *from, const char *to) { return linkat(HERE, from, HERE, to, 0); }

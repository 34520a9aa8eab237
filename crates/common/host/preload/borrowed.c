// Replaces a borrowed link with a file or a folder of the run's own.

#include "preload.h"

#include <sys/file.h>
#include <sys/sendfile.h>
#include <time.h>

#define EXCHANGE 2

static bool has_mark(int folder, const char *path, bool may_be_shared) {
    char start[sizeof SHARED] = {0};
    int error = errno;
    syscall(SYS_readlinkat, folder, path, start, sizeof start - 1);
    errno = error;
    return starts_with(start, BORROWED) || (may_be_shared && starts_with(start, SHARED));
}

bool is_borrowed(int folder, const char *path) { return has_mark(folder, path, false); }

// Whether it is a link that the app takes for the file or folder behind it.
bool is_disguised(int folder, const char *path) { return has_mark(folder, path, true); }

// For the runner, which must tell a run's own files from those that only look so.
EXPORT int umbel_is_disguised(const char *path) { return is_disguised(AT_FDCWD, path); }

// The same. `target` has PATH_MAX bytes.
EXPORT int umbel_read_link(const char *path, char *target) { return read_link(AT_FDCWD, path, target); }

// Calls `visit` with each name in the open folder, until one call fails.
int each_entry(int folder, int (*visit)(int, const char *, void *), void *context) {
    char entries[1024] __attribute__((aligned(8)));
    long length;
    while ((length = syscall(SYS_getdents64, folder, entries, sizeof entries)) > 0) {
        for (long at = 0; at < length; at += ((struct dirent64 *)(entries + at))->d_reclen) {
            const char *name = entries + at + __builtin_offsetof(struct dirent64, d_name);
            if (strcmp(name, ".") && strcmp(name, "..") && visit(folder, name, context)) return -1;
        }
    }
    return length;
}

static void close_quietly(int file) {
    int error = errno;
    if (file >= 0) syscall(SYS_close, file);
    errno = error;
}

// `lend` in the launcher's `mirror/build.rs` follows the same rule.
int lend(int real, const char *name, void *context) {
    struct lending *lending = context;
    char target[PATH_MAX];
    // A link that stays inside its folder means the same in the mirror.
    bool stays = read_link(real, name, target) && target[0] != '/' && !strstr(target, "..");
    if (!stays && snprintf(target, PATH_MAX, "%s/%s", lending->real, name) >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return -1;
    }
    return syscall(SYS_symlinkat, target, lending->draft, name);
}

static int draft_folder(int parent, const char *draft, const char *real, mode_t mode) {
    if (syscall(SYS_mkdirat, parent, draft, mode | 0700)) return -1;
    int from = raw_open(AT_FDCWD, real, O_RDONLY, 0), to = raw_open(parent, draft, O_RDONLY, 0);
    int result = from < 0 || to < 0 ? -1 : each_entry(from, lend, &(struct lending){real, to});
    close_quietly(from);
    close_quietly(to);
    return result;
}

int copy_content(int from, int to) {
    long sent;
    while ((sent = sendfile(to, from, NULL, 1 << 30)) > 0 || (sent < 0 && errno == EINTR)) {}
    if (sent == 0 || (errno != EINVAL && errno != ENOSYS)) return sent;
    // Not every file system has `sendfile`.
    char piece[4096];
    while ((sent = read(from, piece, sizeof piece)) > 0) {
        for (long at = 0, written; at < sent; at += written) {
            if ((written = write(to, piece + at, sent - at)) < 0) return -1;
        }
    }
    return sent;
}

static int draft_file(int parent, const char *draft, const char *real, const struct stat *facts,
                      enum use use) {
    int to = raw_open(parent, draft, O_WRONLY | O_CREAT | O_EXCL, 0600), result = 0;
    if (to < 0) return -1;
    // A file that is read-only keeps its content, since the call is about to fail.
    if (use != OVERWRITE || !(facts->st_mode & S_IWUSR)) {
        int from = raw_open(AT_FDCWD, real, O_RDONLY, 0);
        result = from < 0 ? -1 : copy_content(from, to);
        close_quietly(from);
    }
    if (result == 0) {
        syscall(SYS_fchmod, to, facts->st_mode & 0777);
        syscall(SYS_utimensat, to, NULL, (struct timespec[]){facts->st_atim, facts->st_mtim}, 0);
    }
    close_quietly(to);
    return result;
}

static int remove_entry(int folder, const char *name, void *unused) {
    (void)unused;
    return syscall(SYS_unlinkat, folder, name, 0);
}

static void discard(int parent, const char *draft) {
    int error = errno;
    if (remove_entry(parent, draft, NULL) && errno != ENOENT) {
        int folder = raw_open(parent, draft, O_RDONLY | O_DIRECTORY | O_NOFOLLOW, 0);
        each_entry(folder, remove_entry, NULL);
        close_quietly(folder);
        syscall(SYS_unlinkat, parent, draft, AT_REMOVEDIR);
    }
    errno = error;
}

// Several processes may have made a draft. The first one's counts, since it may be written to already.
static int put_in_place(int parent, const char *draft, const char *name, bool is_folder) {
    int locked, result = 0;
    while ((locked = flock(parent, LOCK_EX)) && errno == EINTR) {}
    if (is_borrowed(parent, name)) {
        if (!is_folder) {
            result = syscall(SYS_renameat, parent, draft, parent, name);
        } else if (locked != 0 || syscall(SYS_renameat2, parent, draft, parent, name, EXCHANGE)) {
            // Where the two cannot be exchanged, the folder is missing for an instant.
            remove_entry(parent, name, NULL);
            result = syscall(SYS_renameat, parent, draft, parent, name);
            if (result && (errno == ENOTEMPTY || errno == EEXIST)) result = 0;
        }
    }
    int error = errno;
    flock(parent, LOCK_UN);
    errno = error;
    return result;
}

// `path` is absolute, and only its last part is a link. A file becomes a copy, and a folder becomes
// a new one with borrowed entries.
int take_over(const char *path, enum use use) {
    char real[PATH_MAX], draft[64];
    struct stat facts;
    const char *name = strrchr(path, '/') + 1;
    if (!read_link(AT_FDCWD, path, real) || !starts_with(real, BORROWED)) return 0;
    if (raw_stat(AT_FDCWD, real, &facts, 0)) {
        // A write would bring back the real file, which has gone.
        return errno == ENOENT && use != REMOVE ? remove_entry(AT_FDCWD, path, NULL) : 0;
    }
    bool is_folder = S_ISDIR(facts.st_mode);
    bool needs_content = use != LOOK && use != PASS && use != CREATE && use != REMOVE;
    if (is_folder ? use == CREATE : !(S_ISREG(facts.st_mode) && needs_content)) return 0;

    char above[name - path + 1];
    memcpy(above, path, name - path);
    above[name - path] = 0;
    int parent = raw_open(AT_FDCWD, above, O_RDONLY | O_DIRECTORY, 0);
    if (parent < 0) return -1;
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(draft, sizeof draft, DRAFT "%ld-%ld", syscall(SYS_gettid), (long)now.tv_nsec);
    int result = is_folder ? draft_folder(parent, draft, real, facts.st_mode & 0777)
                           : draft_file(parent, draft, real, &facts, use);
    if (result == 0) result = put_in_place(parent, draft, name, is_folder);
    discard(parent, draft);
    close_quietly(parent);
    return result;
}

static int take_over_entry(int folder, const char *name, void *context) {
    (void)folder;
    char *path = context;
    size_t length = strlen(path);
    if (length + 1 + strlen(name) >= PATH_MAX || starts_with(name, DRAFT)) return 0;
    path[length] = '/';
    strcpy(path + length + 1, name);
    int result = take_over_tree(path);
    path[length] = 0;
    return result;
}

// What is moved may leave the mirror, as for the run's outputs, so nothing in it stays borrowed.
// `path` is in a buffer of PATH_MAX bytes.
int take_over_tree(char *path) {
    if (is_borrowed(AT_FDCWD, path) && take_over(path, MOVE)) return -1;
    int folder = raw_open(AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW, 0);
    if (folder < 0) return 0;
    int result = each_entry(folder, take_over_entry, path);
    close_quietly(folder);
    return result;
}

// Makes a borrowed or shared link look like the file or folder that it leads to.
//
// Otherwise `Path.resolve` would give an app the real path to write to, `os.walk` would pass over a
// borrowed folder, and `shutil.rmtree` would refuse it.

#include "preload.h"

#define MOST_IDENTITIES 256

// The folders that this process has taken over last by opening them.
static struct {
    dev_t device, real_device;
    ino_t inode, real_inode;
} identities[MOST_IDENTITIES];
static unsigned identities_made;

// `shutil.rmtree` and `rm -r` check that the folder they have opened is the one they looked at.
void keep_identity(const struct stat *real, const struct stat *own) {
    // A new folder often gets the inode of one that has just been removed.
    for (unsigned at = 0; at < MOST_IDENTITIES; at++) {
        if (identities[at].inode == own->st_ino && identities[at].device == own->st_dev) {
            identities[at].inode = 0;
        }
    }
    unsigned at = __atomic_fetch_add(&identities_made, 1, __ATOMIC_RELAXED) % MOST_IDENTITIES;
    identities[at] = (__typeof__(*identities)){own->st_dev, real->st_dev, own->st_ino, real->st_ino};
}

static int with_identity(int result, struct stat *facts) {
    if (result || !S_ISDIR(facts->st_mode)) return result;
    for (unsigned at = 0; at < identities_made && at < MOST_IDENTITIES; at++) {
        if (identities[at].inode == facts->st_ino && identities[at].device == facts->st_dev) {
            facts->st_dev = identities[at].real_device;
            facts->st_ino = identities[at].real_inode;
            break;
        }
    }
    return 0;
}

static int stat_at(int folder, const char *path, struct stat *facts, int flags) {
    REROUTE(folder, path);
    if (goes_up(path)) prepare(folder, path, PASS, false);
    int result = raw_stat(folder, path, facts, flags);
    if (result == 0 && S_ISLNK(facts->st_mode)) {
        // Any other link is looked at again too, since it may have been taken over just now.
        if (is_disguised(folder, path)) flags &= ~AT_SYMLINK_NOFOLLOW;
        result = raw_stat(folder, path, facts, flags);
    }
    return with_identity(result, facts);
}

#define STAT(name, old_name, result, ...)                                                          \
    REPLACE(name, (__VA_ARGS__), result)                                                           \
    REPLACE(name##64, (__VA_ARGS__), result)                                                       \
    REPLACE(old_name, (int version __attribute__((unused)), __VA_ARGS__), result)                  \
    REPLACE(old_name##64, (int version __attribute__((unused)), __VA_ARGS__), result)

STAT(stat, __xstat, stat_at(AT_FDCWD, path, facts, 0), const char *path, void *facts)
STAT(lstat, __lxstat, stat_at(AT_FDCWD, path, facts, AT_SYMLINK_NOFOLLOW), const char *path,
     void *facts)
STAT(fstatat, __fxstatat, stat_at(at, path, facts, flags), int at, const char *path, void *facts,
     int flags)
STAT(fstat, __fxstat, with_identity(syscall(SYS_fstat, file, facts), facts), int file, void *facts)

struct statx;

EXPORT int statx(int at, const char *path, int flags, unsigned mask, struct statx *facts) {
    REROUTE(at, path);
    if (goes_up(path)) prepare(at, path, PASS, false);
    if ((flags & AT_SYMLINK_NOFOLLOW) && is_disguised(at, path)) flags &= ~AT_SYMLINK_NOFOLLOW;
    if (NEXT(statx)) return NEXT(statx)(at, path, flags, mask, facts);
    errno = ENOSYS;
    return -1;
}

EXPORT int access(const char *path, int mode) {
    REROUTE(AT_FDCWD, path);
    if (goes_up(path)) prepare(AT_FDCWD, path, PASS, false);
    return syscall(SYS_faccessat, AT_FDCWD, path, mode);
}

EXPORT int faccessat(int at, const char *path, int mode, int flags) {
    REROUTE(at, path);
    if (goes_up(path)) prepare(at, path, PASS, false);
    return NEXT(faccessat)(at, path, mode, flags);
}

// An allocator may call this while it starts, when `dlsym` cannot be used.
EXPORT ssize_t readlinkat(int at, const char *path, char *target, size_t size) {
    REROUTE(at, path);
    if (!is_disguised(at, path)) return syscall(SYS_readlinkat, at, path, target, size);
    errno = EINVAL;
    return -1;
}

EXPORT ssize_t readlink(const char *path, char *target, size_t size) {
    return readlinkat(AT_FDCWD, path, target, size);
}

EXPORT char *realpath(const char *path, char *given) {
    char own[PATH_MAX], *resolved = given ? given : own;
    struct stat facts;
    REROUTE(AT_FDCWD, path);
    if (resolve_in_mirror(path, resolved)) {
        if (raw_stat(AT_FDCWD, resolved, &facts, 0)) return NULL;
    } else if (!NEXT(realpath)(path, resolved)) {
        return NULL;
    }
    return given ? given : strdup(own);
}

EXPORT char *__realpath_chk(const char *path, char *given, size_t size) {
    if (size < PATH_MAX) abort();
    return realpath(path, given);
}

EXPORT char *canonicalize_file_name(const char *path) { return realpath(path, NULL); }

// `dirname` of the real path of a shared folder would leave the mirror.
EXPORT char *getcwd(char *given, size_t size) {
    char place[PATH_MAX];
    if (!find_shared_working_dir(place)) return NEXT(getcwd)(given, size);
    if ((given || size) && strlen(place) >= size) {
        errno = ERANGE;
        return NULL;
    }
    char *buffer = given ? given : malloc(size ? size : strlen(place) + 1);
    return buffer ? strcpy(buffer, place) : NULL;
}

EXPORT char *__getcwd_chk(char *given, size_t size, size_t room) {
    if (room < size) abort();
    return getcwd(given, size);
}

EXPORT char *get_current_dir_name(void) {
    char place[PATH_MAX];
    return find_shared_working_dir(place) ? strdup(place) : NEXT(get_current_dir_name)();
}

static __thread bool lists_only_own;

// For the runner, which looks for what the run has written, among any number of links.
EXPORT void umbel_list_only_own(int is_on) { lists_only_own = is_on; }

EXPORT DIR *opendir(const char *path) {
    REROUTE(AT_FDCWD, path);
    if (!lists_only_own && lend_all_in(AT_FDCWD, path)) return NULL;
    if (goes_up(path)) prepare(AT_FDCWD, path, PASS, false);
    DIR *folder = NEXT(opendir)(path);
    if (folder) mark_if_borrowed(dirfd(folder), path);
    if (!folder) note_denial(AT_FDCWD, path, PASS);
    return folder;
}

// `later_names.py` sets UMBEL_UNLISTED. Between slashes, it has a folder's inode and a name in it.
static bool is_unlisted(DIR *folder, const char *name) {
    if (lists_only_own && is_disguised(dirfd(folder), name)) return true;
    const char *unlisted = getenv("UMBEL_UNLISTED");
    struct stat facts;
    char key[NAME_MAX + 32];
    if (starts_with(name, DRAFT)) return true;
    if (!unlisted || syscall(SYS_fstat, dirfd(folder), &facts)) return false;
    snprintf(key, sizeof key, "/%llu %s/", (unsigned long long)facts.st_ino, name);
    return strstr(unlisted, key);
}

EXPORT struct dirent64 *readdir64(DIR *folder) {
    struct dirent64 *entry;
    while ((entry = NEXT(readdir64)(folder)) && is_unlisted(folder, entry->d_name)) {}
    if (entry && entry->d_type == DT_LNK) {
        struct stat facts;
        int error = errno;
        if (!stat_at(dirfd(folder), entry->d_name, &facts, AT_SYMLINK_NOFOLLOW)) {
            entry->d_type = IFTODT(facts.st_mode);
        }
        errno = error;
    }
    return entry;
}

// The two are the same on a 64-bit system.
EXPORT struct dirent *readdir(DIR *folder) { return (struct dirent *)readdir64(folder); }

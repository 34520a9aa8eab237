// Lends the entries of a crowded folder above the working directory once the app asks for them.
//
// The launcher gives such a folder only a link to the real one, under the name REST. That link goes
// when all entries have been lent, which must be before the folder is listed or loses an entry.

#include "preload.h"

#include <sys/file.h>

// `REST` in `src/preload.rs` is the same. No listing shows a name that starts like a draft's.
#define REST DRAFT "rest"

bool has_crowded_folder(void) { return places() && strstr(places(), ENTRY_END CROWDED); }

static int lend_missing(int real, const char *name, void *lending) {
    return lend(real, name, lending) && errno != EEXIST ? -1 : 0;
}

// Lends all entries if `name` is null.
static int lend_from_rest(const char *folder, const char *name) {
    char real[PATH_MAX];
    struct stat facts;
    int error = errno, own = raw_open(AT_FDCWD, folder, O_RDONLY | O_DIRECTORY, 0), result = 0;
    // Otherwise an entry could come back that another process has just removed.
    if (own >= 0 && is_borrowed(own, REST)) {
        while (flock(own, LOCK_EX) && errno == EINTR) {}
        int from = read_link(own, REST, real) ? raw_open(AT_FDCWD, real, O_RDONLY, 0) : -1;
        struct lending lending = {real, own};
        if (from >= 0 && !name) {
            result = each_entry(from, lend_missing, &lending) || syscall(SYS_unlinkat, own, REST, 0);
        } else if (from >= 0 && !raw_stat(from, name, &facts, AT_SYMLINK_NOFOLLOW)) {
            result = lend_missing(from, name, &lending);
        }
        if (result) error = errno;
        if (from >= 0) syscall(SYS_close, from);
        flock(own, LOCK_UN);
    }
    if (own >= 0) syscall(SYS_close, own);
    errno = error;
    return result ? -1 : 0;
}

// Lends the entry at `path`, or all that are beside it. `path` is absolute, and is put back as it was.
int lend_late(char *path, bool with_neighbours) {
    if (!has_crowded_folder() || !is_above(path)) return 0;
    char *slash = strrchr(path, '/');
    *slash = 0;
    int result = lend_from_rest(path, with_neighbours ? NULL : slash + 1);
    *slash = '/';
    return result;
}

// Comes before any use of a path. Following it lends the entries on its way.
void lend_on_way(int at, const char *path) {
    char resolved[PATH_MAX];
    int error = errno;
    if (has_crowded_folder()) resolve(at, path, resolved);
    errno = error;
}

int lend_all_in(int at, const char *folder) {
    char resolved[PATH_MAX];
    bool may_be_crowded = has_crowded_folder() && resolve(at, folder, resolved) && is_above(resolved);
    return may_be_crowded ? lend_from_rest(resolved, NULL) : 0;
}

// Follows a path as the kernel would, and takes over the borrowed links on its way.

#include "preload.h"

#define MOST_LINKS 40

enum outcome { FAILED = -1, UNRESOLVED, RESOLVED, RESOLVED_IN_MIRROR };

// The root is the empty string here.
bool find_start(int folder, const char *path, char *resolved) {
    resolved[0] = 0;
    if (path[0] == '/') return true;
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
    bool is_known = folder == AT_FDCWD ? syscall(SYS_getcwd, resolved, PATH_MAX) > 0
                                       : read_link(AT_FDCWD, link, resolved);
    if (!is_known || resolved[0] != '/') return false;
    if (!resolved[1]) resolved[0] = 0;
    return true;
}

// Sets `is_behind_link` if the path leads through a link that is watched with all that is behind it.
static enum outcome walk(int folder, const char *path, enum use use, bool follows, char *resolved,
                         bool *is_behind_link) {
    char rest[PATH_MAX], target[PATH_MAX];
    if (is_null(path) || !path[0] || strlen(path) >= PATH_MAX) return UNRESOLVED;
    if (!find_start(folder, path, resolved)) return UNRESOLVED;
    enum outcome outcome = RESOLVED;
    if (use == SHOW && path[0] != '/' && find_shared_working_dir(target)) {
        strcpy(resolved, target);
        outcome = RESOLVED_IN_MIRROR;
    }
    int links = 0;
    for (char *part = strcpy(rest, path); *(part += strspn(part, "/"));) {
        size_t length = strcspn(part, "/"), above = strlen(resolved);
        char *name = part;
        part += length;
        if (length == 1 && name[0] == '.') continue;
        if (length == 2 && starts_with(name, "..")) {
            if (above) *strrchr(resolved, '/') = 0;
            continue;
        }
        if (above + 1 + length >= PATH_MAX) return UNRESOLVED;
        resolved[above] = '/';
        memcpy(resolved + above + 1, name, length);
        resolved[above + 1 + length] = 0;
        if (!read_link(AT_FDCWD, resolved, target)) {
            if (errno != ENOENT || !has_crowded_folder()) continue;
            if (lend_late(resolved, false)) return FAILED;
            if (!read_link(AT_FDCWD, resolved, target)) continue;
        }

        bool is_last = !part[strspn(part, "/")];
        if (starts_with(target, BORROWED) || (use == SHOW && starts_with(target, SHARED))) {
            outcome = RESOLVED_IN_MIRROR;
            bool is_left = use == LOOK || use == SHOW || (is_last && use == PASS);
            bool is_changed = is_last && !is_left && use != HOLD && use != CREATE;
            if (is_changed) keep_earlier(resolved, use, false);
            if (!is_left && take_over(resolved, is_last ? use : PASS)) return FAILED;
        } else if (follows || *part) {
            bool may_change = use != LOOK && use != SHOW && use != PASS;
            if (is_last && may_change && prepare_reopening(resolved, target)) return FAILED;
            if (++links > MOST_LINKS || strlen(target) + strlen(part) >= PATH_MAX) return UNRESOLVED;
            *is_behind_link = *is_behind_link || is_watched_link(resolved);
            part = strcpy(rest, strcat(target, part));
            resolved[rest[0] == '/' ? 0 : above] = 0;
        }
    }
    return outcome;
}

// Fills a buffer of PATH_MAX bytes, and follows no borrowed link.
bool resolve(int folder, const char *path, char *resolved) {
    return walk(folder, path, LOOK, true, resolved, &(bool){true}) >= RESOLVED;
}

// False for a path that meets no borrowed or shared link.
bool resolve_in_mirror(const char *path, char *resolved) {
    return walk(AT_FDCWD, path, SHOW, true, resolved, &(bool){true}) == RESOLVED_IN_MIRROR;
}

// Comes after `prepare` for both ends.
void prepare_renaming(int from_at, const char *from, int to_at, const char *to) {
    char source[PATH_MAX], target[PATH_MAX];
    int error = errno;
    bool is_behind_link = false;
    bool is_known = walk(from_at, from, LOOK, false, source, &is_behind_link) >= RESOLVED &&
                    walk(to_at, to, LOOK, false, target, &is_behind_link) >= RESOLVED;
    if (is_known) keep_renamed(source, target, is_behind_link);
    errno = error;
}

// Comes before a call that uses the path. If this fails, the call must not be made. Returns 1 if the
// path led through a borrowed link.
int prepare(int folder, const char *path, enum use use, bool follows) {
    char resolved[PATH_MAX];
    struct stat facts;
    // Some calls take an empty path for the open file itself.
    if (use == HOLD && folder != AT_FDCWD && (is_null(path) || !path[0])) {
        return take_over_descriptor(folder);
    }
    int error = errno;
    bool is_behind_link = false;
    enum outcome outcome = walk(folder, path, use, follows, resolved, &is_behind_link);
    if (outcome == FAILED) return -1;
    if (outcome != UNRESOLVED && (use == REMOVE || use == MOVE) && lend_late(resolved, true)) return -1;
    if (use == HOLD && lend_all_in(folder, path)) return -1;
    if (outcome != UNRESOLVED && use != PASS && use != HOLD) {
        if (use == MOVE && take_over_tree(resolved)) return -1;
        bool will_fail = use == CREATE && !raw_stat(AT_FDCWD, resolved, &facts, AT_SYMLINK_NOFOLLOW);
        if (!will_fail) keep_earlier(resolved, use, is_behind_link);
    }
    errno = error;
    return outcome == RESOLVED_IN_MIRROR;
}

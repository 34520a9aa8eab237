// Records what a path was before its first change. `undo.py` gives the orders and reads the records.
//
// UMBEL_UNDO has orders, and an order has fields: a letter, the folder for its records, the start
// of the paths to watch, and the starts of those to pass over. `Watch` there explains the letters.

#include "preload.h"

#include <time.h>

#define MOST_BYTES (1LL << 30)
#define MOST_SMALL_BYTES (1LL << 20)
#define MOST_NEW_FOLDERS 5
#define MOST_HEADER_BYTES (PATH_MAX + 100)

enum watch { SPARING_LOGS = 'a', THROUGH_LINKS = 'l', SMALL_FILES = 's' };

// Returns whether the order covers the path, and fills a buffer of PATH_MAX bytes with its folder.
static bool covers(const char *order, const char *path, bool is_behind_link, char *folder) {
    int at = 0;
    for (const char *field = order + strcspn(order, FIELD_END ENTRY_END); *field == *FIELD_END; at++) {
        size_t length = strcspn(++field, FIELD_END ENTRY_END);
        if (at == 0) {
            if (length >= PATH_MAX) return false;
            memcpy(folder, field, length);
            folder[length] = 0;
        } else if (at == 1 && is_behind_link && *order == THROUGH_LINKS) {
            // It may lie anywhere.
        } else if ((strncmp(path, field, length) == 0) != (at == 1)) {
            return false;
        }
        field += length;
    }
    return at > 1 && !strstr(path, "/__pycache__");
}

static int make_folder(char *path, int most) {
    if (syscall(SYS_mkdirat, AT_FDCWD, path, 0700) == 0 || errno == EEXIST) return 0;
    char *slash = strrchr(path, '/');
    if (errno != ENOENT || most == 1 || !slash) return -1;
    *slash = 0;
    int result = make_folder(path, most - 1);
    *slash = '/';
    return result ? result : make_folder(path, 1);
}

// FNV-1a with 128 bits.
static void name_record(const char *path, char name[33]) {
    unsigned __int128 hash = (unsigned __int128)0x6c62272e07bb0142 << 64 | 0x62b821756295c58d;
    for (; *path; path++) hash = (hash ^ (unsigned char)*path) * ((unsigned __int128)1 << 88 | 0x13b);
    snprintf(name, 33, "%016llx%016llx", (unsigned long long)(hash >> 64), (unsigned long long)hash);
}

// Returns the header's length with its NUL, or 0 for a path that needs no record.
static int describe(const char *path, enum use use, enum watch watch, char *header) {
    struct stat facts = {0};
    char kind = '-';
    if (use != MADE && raw_stat(AT_FDCWD, path, &facts, AT_SYMLINK_NOFOLLOW) == 0) {
        struct stat behind;
        bool leads_on = S_ISLNK(facts.st_mode) && !raw_stat(AT_FDCWD, path, &behind, 0);
        if (leads_on && S_ISDIR(behind.st_mode) && is_borrowed(AT_FDCWD, path)) facts = behind;
        if (S_ISREG(facts.st_mode)) {
            kind = use == APPEND && watch == SPARING_LOGS ? 'a' : 'f';
            if (watch == SMALL_FILES && facts.st_size > MOST_SMALL_BYTES) kind = '?';
        } else if (S_ISDIR(facts.st_mode) || S_ISLNK(facts.st_mode)) {
            kind = S_ISDIR(facts.st_mode) ? 'd' : 'l';
        } else {
            return 0;
        }
    } else if (use != MADE && (errno != ENOENT || use == REMOVE || use == MOVE)) {
        return 0;
    }
    long long modified = facts.st_mtim.tv_sec * 1000000000LL + facts.st_mtim.tv_nsec;
    return 1 + snprintf(header, MOST_HEADER_BYTES, "%c %u %lld %lld %llu %s", kind,
                        facts.st_mode & 0777, modified, (long long)facts.st_size,
                        (unsigned long long)facts.st_ino, path);
}

static bool write_record(int file, const char *path, const char *header, int length) {
    if (write(file, header, length) != length) return false;
    if (header[0] == 'l') {
        char target[PATH_MAX];
        return read_link(AT_FDCWD, path, target) && write(file, target, strlen(target)) > 0;
    }
    if (header[0] != 'f') return true;
    long long size = atoll(strchr(strchr(header + 2, ' ') + 1, ' '));
    int from = size > MOST_BYTES ? -1 : raw_open(AT_FDCWD, path, O_RDONLY, 0);
    bool is_kept = from >= 0 && copy_content(from, file) == 0;
    if (from >= 0) syscall(SYS_close, from);
    if (syscall(SYS_ftruncate, file, length + (is_kept ? size : 0))) return false;
    return is_kept || pwrite(file, "?", 1, 0) == 1;
}

static void keep_in(int folder, const char *path, enum use use, enum watch watch) {
    char name[33], draft[64], header[MOST_HEADER_BYTES] = {0};
    name_record(path, name);
    int earlier = raw_open(folder, name, O_RDONLY, 0), length;
    if (earlier >= 0) {
        length = read(earlier, header, sizeof header - 1);
        syscall(SYS_close, earlier);
        if (length <= 0 || header[0] != 'a' || use == APPEND) return;
        // The earlier content is still the start of the file, but not for much longer.
        header[0] = 'f';
        length = strlen(header) + 1;
    } else if (!(length = describe(path, use, watch, header))) {
        return;
    }
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    snprintf(draft, sizeof draft, "%ld-%ld.draft", syscall(SYS_gettid), (long)now.tv_nsec);
    int file = raw_open(folder, draft, O_WRONLY | O_CREAT | O_EXCL, 0600);
    if (file < 0) return;
    bool is_whole = write_record(file, path, header, length);
    syscall(SYS_close, file);
    // Of several processes, the first one's record counts. Not every file system has hard links.
    bool is_done = !is_whole;
    if (is_whole && earlier < 0) {
        is_done = syscall(SYS_linkat, folder, draft, folder, name, 0) == 0 || errno == EEXIST;
    }
    if (!is_done) syscall(SYS_renameat, folder, draft, folder, name);
    syscall(SYS_unlinkat, folder, draft, 0);
}

// The mark says that nothing of the earlier content is left, and its time says since when.
static void mark_replaced(int folder, const char *path) {
    char name[64];
    name_record(path, name);
    int file = raw_open(folder, strcat(name, ".replaced"), O_WRONLY | O_CREAT, 0600);
    if (file < 0) return;
    syscall(SYS_utimensat, file, NULL, NULL, 0);
    syscall(SYS_close, file);
}

bool is_watched_link(const char *path) {
    char records[PATH_MAX], inside[strlen(path) + 2];
    strcat(strcpy(inside, path), "/");
    for (const char *order = getenv("UMBEL_UNDO"); order; order = strchr(order, *ENTRY_END)) {
        order += *order == *ENTRY_END;
        if (*order == THROUGH_LINKS && covers(order, inside, false, records)) return true;
    }
    return false;
}

// Returns whether any order covers the path, which has no link but perhaps its last part.
bool keep_earlier(const char *path, enum use use, bool is_behind_link) {
    char records[PATH_MAX];
    bool is_covered = false;
    for (const char *order = getenv("UMBEL_UNDO"); order; order = strchr(order, *ENTRY_END)) {
        order += *order == *ENTRY_END;
        if (!covers(order, path, is_behind_link, records)) continue;
        is_covered = true;
        int folder = raw_open(AT_FDCWD, records, O_RDONLY | O_DIRECTORY, 0);
        if (folder < 0 && make_folder(records, MOST_NEW_FOLDERS) == 0) {
            folder = raw_open(AT_FDCWD, records, O_RDONLY | O_DIRECTORY, 0);
        }
        if (folder < 0) continue;
        keep_in(folder, path, use, *order);
        bool replaces = use == OVERWRITE || use == REMOVE || use == MOVE;
        if (replaces && *order == SMALL_FILES) mark_replaced(folder, path);
        syscall(SYS_close, folder);
    }
    return is_covered;
}

struct renaming {
    char *from, *to;
    bool is_behind_link;
};

static int keep_renamed_entry(int folder, const char *name, void *context) {
    (void)folder;
    struct renaming *ends = context;
    size_t from = strlen(ends->from), to = strlen(ends->to);
    if ((from > to ? from : to) + 1 + strlen(name) >= PATH_MAX) return 0;
    strcat(strcat(ends->from, "/"), name);
    strcat(strcat(ends->to, "/"), name);
    keep_renamed(ends->from, ends->to, ends->is_behind_link);
    ends->from[from] = ends->to[to] = 0;
    return 0;
}

// All that a folder holds changes its path with it. Both paths are in buffers of PATH_MAX bytes.
void keep_renamed(char *from, char *to, bool is_behind_link) {
    struct stat facts;
    if (raw_stat(AT_FDCWD, from, &facts, AT_SYMLINK_NOFOLLOW)) return;
    bool is_covered =
        keep_earlier(from, MOVE, is_behind_link) | keep_earlier(to, OVERWRITE, is_behind_link);
    int folder = is_covered && S_ISDIR(facts.st_mode) ? raw_open(AT_FDCWD, from, O_RDONLY, 0) : -1;
    if (folder < 0) return;
    each_entry(folder, keep_renamed_entry, &(struct renaming){from, to, is_behind_link});
    syscall(SYS_close, folder);
}

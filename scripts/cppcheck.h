/* What cppcheck needs to know of the libraries' macros, since it does not read their headers. */
#define G_GNUC_PRINTF(format, arguments)
#define G_DEFINE_AUTOPTR_CLEANUP_FUNC(type, function)
#define G_DEFINE_AUTO_CLEANUP_CLEAR_FUNC(type, function)
#define G_GINT64_FORMAT "ld"
#define G_GUINT64_FORMAT "lu"
#define G_GSIZE_FORMAT "zu"
#define G_CSET_A_2_Z "A"
#define G_CSET_a_2_z "a"
#define G_CSET_DIGITS "0"
#define G_N_ELEMENTS(array) (sizeof(array) / sizeof((array)[0]))
#define G_STRUCT_MEMBER(type, pointer, offset) (*(type *)((char *)(pointer) + (offset)))
#define g_array_index(array, type, index) (((type *)(array)->data)[index])
#define g_autofree
#define g_auto(type) type
#define g_autoptr(type) type *
#define g_error(...) abort()
#define g_assert_not_reached() abort()
#define g_new(type, count) ((type *)g_malloc(sizeof(type) * (count)))
#define g_new0(type, count) ((type *)g_malloc0(sizeof(type) * (count)))
#define json_object_object_foreach(object, key, value)                                             \
    char *key;                                                                                     \
    json_object *value;                                                                            \
    while (json_next(object, &key, &value))
#define G_STRINGIFY(macro) #macro

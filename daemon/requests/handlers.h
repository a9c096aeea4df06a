/* One function for each request. */
#pragma once

#include "daemon/session/session.h"

/* read.c */
int handle_describe(struct session *session, const Wire__DatasetRef *request, struct error *err);
int handle_select(struct session *session, const Wire__Select *request, struct error *err);
int handle_list_encodings(struct session *session, const Wire__DatasetRef *request,
                          struct error *err);
int handle_list_keys(struct session *session, const Wire__ListKeys *request, struct error *err);
int handle_list_metas(struct session *session, const Wire__ListKeys *request, struct error *err);
int handle_join(struct session *session, const Wire__Join *request, struct error *err);
int handle_list_omissions(struct session *session, const Wire__ListOmissions *request,
                          struct error *err);

/* sample.c */
int handle_read_sample(struct session *session, const Wire__ReadSample *request, struct error *err);

/* write.c */
int handle_open_writer(struct session *session, const Wire__OpenWriter *request, struct error *err);
int handle_put(struct session *session, Wire__Put **request, struct error *err);
int handle_put_more(struct session *session, const Wire__Payload *request, struct error *err);
int handle_lease(struct session *session, const Wire__Lease *request, struct error *err);
int handle_note_omissions(struct session *session, const Wire__Omissions *request,
                          struct error *err);
int handle_make_mock(struct session *session, const Wire__MakeMock *request, struct error *err);
int handle_flush(struct session *session, const Wire__Flush *request, struct error *err);

/* stream.c */
int handle_open_stream(struct session *session, Wire__OpenStream *request, struct error *err);
int handle_seek(struct session *session, const Wire__Seek *request, struct error *err);

int handle_release(struct session *session, struct error *err);

/* statistics.c */
int handle_describe_mixture(struct session *session, const Wire__Mixture *request,
                            struct error *err);
int handle_list_buckets(struct session *session, Wire__OpenStream *request, struct error *err);
int handle_preview(struct session *session, Wire__OpenStream *request, struct error *err);
int handle_statistics(struct session *session, Wire__OpenStream *request, struct error *err);

/* inspect.c */
int handle_inspect(struct session *session, const Wire__Inspect *request, struct error *err);

/* rewrite.c */
int handle_rewrite(struct session *session, Wire__Rewrite **request, struct error *err);
int handle_progress(struct session *session, struct error *err);
/* Stops it if it still runs. */
void rewrite_end(struct rewrite *rewrite);

/* remote.c */
int handle_attach(struct session *session, const Wire__Attach *request, struct error *err);
int handle_add_parts(struct session *session, const Wire__AddParts *request, struct error *err);
int handle_open_fetcher(struct session *session, const Wire__OpenFetcher *request,
                        struct error *err);

/* manage.c */
int handle_share(struct session *session, const Wire__Share *request, struct error *err);
int handle_quota(struct session *session, const Wire__Quota *request, struct error *err);
int handle_delete_cursor(struct session *session, const Wire__DeleteCursor *request,
                         struct error *err);
int handle_rename(struct session *session, const Wire__Rename *request, struct error *err);
int handle_removal(struct session *session, const Wire__Remove *request, struct error *err);

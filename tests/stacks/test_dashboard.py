import json


def test_the_dashboard_shows_the_time_from_upload_to_commit(synth):
    body = json.dumps(synth().consumers["SharedDashboard"])
    assert "archive: seconds from upload to commit" in body
    assert "UploadToCommit" in body
